#pragma once

#include "cuda_runtime.h"

namespace awq::ptx {

inline void copy_async(uint4* to, const void* from, bool valid) {
  *to = valid ? *static_cast<const uint4*>(from) : uint4{};
}
inline void copy_word_async(uint32_t* to, const uint32_t* from, bool valid) { *to = valid ? *from : 0; }
inline void wait_for_all_copies() {}
inline void prefetch_to_l2(const void*) {}

}  // namespace awq::ptx
