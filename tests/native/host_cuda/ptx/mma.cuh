// ldmatrix, as the PTX manual defines it.
#pragma once

#include "cuda_runtime.h"

namespace awq::ptx {

inline void load_matrices(uint32_t (&r)[4], const uint4* row) {
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i)
    r[i] = reinterpret_cast<const uint32_t*>(__shfl_sync(~0u, row, 8 * i + lane / 4))[lane % 4];
}

inline void load_matrices_transposed(uint32_t (&r)[4], const uint4* row) {
  const int lane = threadIdx.x % 32;
  const auto element = [&](int source) -> uint32_t {
    return reinterpret_cast<const uint16_t*>(__shfl_sync(~0u, row, source))[lane / 4];
  };
  for (int i = 0; i < 4; ++i) {
    r[i] = element(8 * i + lane % 4 * 2);
    r[i] |= element(8 * i + lane % 4 * 2 + 1) << 16;
  }
}

}  // namespace awq::ptx
