// Single elements of every float type, and runs of them that move in one access.
#pragma once

#include "core/numeric.cuh"

#if !AWQ_HIP
#include <cuda_fp8.h>
#endif

namespace awq {

// The high byte of a float16.
struct E5m2 {
  uint8_t bits;
};

AWQ_DEVICE float to_float(float value) { return value; }
AWQ_DEVICE float to_float(E5m2 value) { return to_float(__ushort_as_half(value.bits << 8)); }

// To nearest. E5M2 saturates, and has one NaN on every GPU.
template <class T>
AWQ_DEVICE T from_float(float value) {
  if constexpr (std::is_same_v<T, E5m2>) {
#if AWQ_HIP
    return {to_e5m2_bits(__float_as_uint(value))};
#else
    return {isnan(value) ? uint8_t{0x7F} : __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E5M2)};
#endif
  } else if constexpr (std::is_same_v<T, Half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bfloat16(value);
  } else {
    return value;
  }
}

template <class T>
inline constexpr int kVectorWidth = 16 / sizeof(T);

template <class T, int kWidth = kVectorWidth<T>>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Vector {
  T element[kWidth];

  AWQ_DEVICE float operator[](int i) const { return to_float(element[i]); }

  template <class Function>
  static AWQ_DEVICE Vector rounding(Function value_at) {
    Vector result;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) result.element[i] = from_float<T>(value_at(i));
    return result;
  }

  // Through plain words: the compiler would copy the 16-bit classes one element at a time.
  static AWQ_DEVICE Vector load(const T* from) {
    const Bits bits = *reinterpret_cast<const Bits*>(from);
    return bit_cast<Vector>(bits);
  }
  AWQ_DEVICE void store(T* to) const { *reinterpret_cast<Bits*>(to) = bit_cast<Bits>(*this); }

 private:
  static constexpr int kBytes = sizeof(T) * kWidth;
  using Bits = std::conditional_t<
      kBytes == 16, uint4,
      std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, T>>>;
};

// Calls `use` with a value of that type.
template <class Use>
void with_float_type(DType dtype, Use use) {
  dtype == DType::kFloat16 ? use(Half{}) : dtype == DType::kBFloat16 ? use(BFloat16{}) : use(float{});
}

}  // namespace awq
