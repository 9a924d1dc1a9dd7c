// The two 16-bit float types, alone and as pairs packed into a 32-bit register.
#pragma once

#include <cstring>
#include <type_traits>

#include "core/runtime.cuh"

#if AWQ_HIP
#include "core/soft_float.h"
#else
#include <cuda_bf16.h>
#endif

namespace awq {

using Half = __half;
#if AWQ_HIP
struct BFloat16 {
  uint16_t bits;
};
#else
using BFloat16 = __nv_bfloat16;
#endif

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, Half>;

template <class To, class From>
AWQ_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

AWQ_DEVICE float to_float(Half value) { return __half2float(value); }

#if AWQ_HIP
AWQ_DEVICE float to_float(BFloat16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }
AWQ_DEVICE BFloat16 to_bfloat16(float value) { return {to_bfloat16_bits(__float_as_uint(value))}; }

template <class T>
struct Pair {
  static AWQ_DEVICE uint32_t round(float low, float high) { return bits_of(low) | bits_of(high) << 16; }
  static AWQ_DEVICE float low(uint32_t a) { return to_float(bit_cast<T>(uint16_t(a))); }
  static AWQ_DEVICE float high(uint32_t a) { return low(a >> 16); }

 private:
  static AWQ_DEVICE uint32_t bits_of(float value) {
    return kIsHalf<T> ? __half_as_ushort(__float2half_rn(value)) : to_bfloat16(value).bits;
  }
};
#else
AWQ_DEVICE float to_float(BFloat16 value) { return __bfloat162float(value); }
AWQ_DEVICE BFloat16 to_bfloat16(float value) { return __float2bfloat16_rn(value); }

template <class T>
struct Pair {
  using Native = std::conditional_t<kIsHalf<T>, __half2, __nv_bfloat162>;

  static AWQ_DEVICE uint32_t round(float low, float high) {
    if constexpr (kIsHalf<T>) {
      return bit_cast<uint32_t>(__floats2half2_rn(low, high));
    } else {
      return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
    }
  }
  static AWQ_DEVICE float low(uint32_t a) { return __low2float(bit_cast<Native>(a)); }
  static AWQ_DEVICE float high(uint32_t a) { return __high2float(bit_cast<Native>(a)); }
  static AWQ_DEVICE uint32_t sub(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(__hsub2(bit_cast<Native>(a), bit_cast<Native>(b)));
  }
  static AWQ_DEVICE uint32_t abs(uint32_t a) { return bit_cast<uint32_t>(__habs2(bit_cast<Native>(a))); }
  static AWQ_DEVICE uint32_t max(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(__hmax2(bit_cast<Native>(a), bit_cast<Native>(b)));
  }
  static AWQ_DEVICE uint32_t mul(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(__hmul2(bit_cast<Native>(a), bit_cast<Native>(b)));
  }
  static AWQ_DEVICE uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    return bit_cast<uint32_t>(__hfma2(bit_cast<Native>(a), bit_cast<Native>(b), bit_cast<Native>(c)));
  }
};
#endif

// Calls `use` with a value of x's type and one of the scales'. Scales are fp16, or else of x's type.
template <bool kScalesMayBeBFloat16, class Use>
void with_matmul_types(DType dtype, DType scale_dtype, Use use) {
  if (dtype == DType::kFloat16) return use(Half{}, Half{});
  if constexpr (kScalesMayBeBFloat16) {
    if (scale_dtype == DType::kBFloat16) return use(BFloat16{}, BFloat16{});
  }
  use(BFloat16{}, Half{});
}

// Eight neighbouring columns of one row: one 16-byte access once rounded.
struct alignas(16) Octet {
  float value[8];

  AWQ_DEVICE void operator+=(const Octet& other) {
#pragma unroll
    for (int i = 0; i < 8; ++i) value[i] += other.value[i];
  }

  template <class T>
  static AWQ_DEVICE Octet widen(uint4 v) {
    using P = Pair<T>;
    return {{P::low(v.x), P::high(v.x), P::low(v.y), P::high(v.y), P::low(v.z), P::high(v.z), P::low(v.w),
             P::high(v.w)}};
  }

  template <class T>
  AWQ_DEVICE uint4 round() const {
    using P = Pair<T>;
    return {P::round(value[0], value[1]), P::round(value[2], value[3]), P::round(value[4], value[5]),
            P::round(value[6], value[7])};
  }
};

}  // namespace awq
