// Definitions that host and device code share. Plain C++.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define AWQ_HOST_DEVICE __host__ __device__ __forceinline__
#define AWQ_DEVICE __device__ __forceinline__
// For a large lambda. As a real call it would put the sums in local memory.
#define AWQ_INLINE __attribute__((always_inline))
#else
#define AWQ_HOST_DEVICE inline
#endif

struct CUstream_st;

namespace awq {

using Stream = CUstream_st*;

enum class DType { kFloat16, kBFloat16, kFloat32, kE5m2 };

constexpr int element_bytes(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : dtype == DType::kE5m2 ? 1 : 2;
}

inline bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

template <class Int>
AWQ_HOST_DEVICE constexpr Int ceil_div(Int a, Int b) {
  return (a + b - 1) / b;
}

template <class Int>
AWQ_HOST_DEVICE constexpr Int round_up(Int a, Int b) {
  return ceil_div(a, b) * b;
}

}  // namespace awq
