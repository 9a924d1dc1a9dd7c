// Definitions that host and device code share. Plain C++.
#pragma once

#include <cstdint>
#include <type_traits>

#ifndef AWQ_HIP
#define AWQ_HIP 0  // the build sets it, for host files too
#endif

#ifdef __HIP__
#include <hip/hip_runtime.h>  // nvcc includes its own unasked
#endif

#if defined(__CUDACC__) || defined(__HIP__)
#define AWQ_HOST_DEVICE __host__ __device__ __forceinline__
#define AWQ_DEVICE __device__ __forceinline__
#else
#define AWQ_HOST_DEVICE inline
#endif

// For a large lambda. As a real call it would put the accumulators in local memory. MSVC has no such
// attribute.
#ifdef _MSC_VER
#define AWQ_INLINE
#else
#define AWQ_INLINE __attribute__((always_inline))
#endif

struct CUstream_st;
struct ihipStream_t;

namespace awq {

// A HIP build holds the portable kernels alone.
inline constexpr bool kIsHip = AWQ_HIP;

using Stream = std::conditional_t<kIsHip, ihipStream_t*, CUstream_st*>;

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
