// From 4-bit codes to 16-bit floats, two at a time.
#pragma once

#include "core/numeric.cuh"
#include "ptx/bits.cuh"

namespace awq {

// Nibble `index` of each half of `word`, plus a power of two that depends only on T and index. The nibble
// is dropped into the mantissa of a float whose last place there is worth 1, so the difference of two such
// values is exact.
template <class T>
AWQ_DEVICE uint32_t biased_nibbles(uint32_t word, int index) {
  if constexpr (kIsHalf<T>) {  // ten mantissa bits reach two nibbles without a shift
    const uint32_t byte = word >> (index / 2 * 8);
    return index % 2 ? ptx::mask_and_set(byte, 0x00f000f0, 0x54005400)   // 64
                     : ptx::mask_and_set(byte, 0x000f000f, 0x64006400);  // 1024
  } else {
    return ptx::mask_and_set(word >> (4 * index), 0x000f000f, 0x43004300);  // 128
  }
}

// Multiplies a pair of small integers by one scale, rounding the exact product once.
//
// An fp16 scale has three bits more than bf16 holds. Those bits times a 4-bit integer fit bf16 exactly, so
// adding them back in a fused multiply-add still rounds only once.
template <class T, class Scale>
struct Scaler {
  static_assert(std::is_same_v<T, BFloat16> && kIsHalf<Scale>);
  uint32_t head, tail;

  static AWQ_DEVICE Scaler from(uint32_t scale_twice) {
    const float scale = Pair<Scale>::low(scale_twice);
    const uint32_t bits = __float_as_uint(scale);
    const float rest = scale - __uint_as_float(bits & 0xffff0000);
    return {__byte_perm(bits, 0, 0x3232), __byte_perm(__float_as_uint(rest), 0, 0x3232)};
  }
  AWQ_DEVICE uint32_t operator()(uint32_t integers) const {
    return Pair<T>::fma(integers, head, Pair<T>::mul(integers, tail));
  }
};

template <class T>
struct Scaler<T, T> {
  uint32_t scale;

  static AWQ_DEVICE Scaler from(uint32_t scale_twice) { return {scale_twice}; }
  AWQ_DEVICE uint32_t operator()(uint32_t integers) const { return Pair<T>::mul(integers, scale); }
};

}  // namespace awq
