// Attention of one query token per sample over a cache. Plain C++.
#pragma once

#include "core/common.h"
#include "core/device.h"

namespace awq {

inline constexpr int kMaxHeadSize = 256;
inline constexpr int kHeadsPerBlock = 8;  // query heads of one KV head; the narrow side of an mma
inline constexpr int kFewestWarps = 4, kMostWarps = 8;
inline constexpr int kMostTokenBytes = 12 * 1024;  // of shared memory, beside the warps' records

// [batch, heads, head_size]. Strides here are in elements.
struct HeadRows {
  const void* data;
  int64_t sample_stride, head_stride;
};

// A position's elements lie in 16-byte vectors. These follow each other in the ordinary layout, and are a
// whole capacity apart in FasterTransformer's keys.
struct CacheLayout {
  void* data;
  int64_t sample_stride, head_stride, position_stride, vector_stride;
};

// What single_query_attention adds to the cache, which it treats as a ring.
struct NewToken {
  HeadRows key, value;
  int timestep;  // unless there are lengths
  int rotary_size;
  double log2_frequency_step;  // from one rotated pair to the next
  bool neox;
};

struct Attention {
  int batch, heads, kv_heads, head_size, capacity;  // head_size is a multiple of 4
  DType dtype, cache_dtype;
  HeadRows query;
  CacheLayout keys, values;
  const int* lengths;   // or null
  const float* slopes;  // or null
  float scale;
  void* out;  // contiguous
  bool appends = false;
  NewToken token{};
  const uint8_t* mask = nullptr;  // [batch, capacity], or null; only without a new token

  AWQ_HOST_DEVICE int heads_per_kv_head() const { return heads / kv_heads; }
  int blocks_per_split() const { return batch * kv_heads * blocks_per_kv_head(); }
  AWQ_HOST_DEVICE int blocks_per_kv_head() const { return ceil_div(heads_per_kv_head(), kHeadsPerBlock); }
};

// A record is one head's weighted sums of values over some positions, and then their softmax's state.
AWQ_HOST_DEVICE constexpr int record_floats(int head_size) { return head_size + 4; }

struct AttentionPlan {
  bool uses_tensor_cores;
  int padded_head_size;  // that the kernel was compiled for
  int splits;            // of each sample's context, merged in a fixed order
  int warps;
  // Every block has an SM to itself, so it overlaps its start and its end with the kernels around it.
  bool is_one_wave;

  int record_bytes() const { return warps * kHeadsPerBlock * record_floats(padded_head_size) * 4; }

  int64_t workspace_floats(const Attention& a) const {
    return splits > 1 ? int64_t{a.batch} * a.heads * splits * record_floats(a.head_size) : 0;
  }
};

AttentionPlan plan_attention(const Attention& attention, const Device& device);

void launch_attention(const Attention& attention, const AttentionPlan& plan, float* workspace,
                      const Device& device, Stream stream);

}  // namespace awq
