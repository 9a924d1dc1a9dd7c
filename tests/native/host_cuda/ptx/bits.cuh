#pragma once

#include "cuda_runtime.h"

namespace awq::ptx {

inline uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t set) { return (value & mask) | set; }

template <uint32_t kMask>
uint32_t merge(uint32_t chosen, uint32_t rest) {
  return (chosen & kMask) | (rest & ~kMask);
}

}  // namespace awq::ptx
