// Copies keys and values into or out of a cache, encoding or decoding FP8 on the way. Plain C++.
#pragma once

#include "core/common.h"
#include "core/device.h"

namespace awq {

// [batch, heads, length, head_size], with a last stride of 1. Strides are in elements.
struct CacheView {
  void* data;
  int64_t sample_stride, head_stride, position_stride;
};

// No size is zero.
struct KvCopy {
  CacheView to[2], from[2];  // keys, then values
  int batch, heads, length, head_size;
};

// The two types are the same, or one is E5M2. They are not both E5M2.
void launch_copy_kv(const KvCopy& copy, DType from, DType to, const Device& device, Stream stream);

}  // namespace awq
