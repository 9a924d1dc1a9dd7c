// The two 16-bit float types, alone and as pairs packed into a 32-bit register.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "core/common.h"

namespace awq {

using Half = __half;
using BFloat16 = __nv_bfloat16;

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
AWQ_DEVICE float to_float(BFloat16 value) { return __bfloat162float(value); }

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
