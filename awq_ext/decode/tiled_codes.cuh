// Where a thread's pairs of codes lie in its words, in the tiled layouts. Each comes out in the two halves of
// a register, with as few instructions as its width allows. Nothing here needs tensor cores.
#pragma once

#include "core/numeric.cuh"
#include "ptx/bits.cuh"

namespace awq {

AWQ_DEVICE uint32_t rotate_right(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

// Two integers, each from bit `place` of its half and within the half's lowest byte.
struct IntegerPair {
  uint32_t bits;
  int place;
};

template <int kBits>
AWQ_DEVICE IntegerPair integer_pair(const uint32_t* words, int pair) {
  if constexpr (kBits == 8) {
    return {pair % 2 ? __byte_perm(words[pair / 2], 0, 0x4341) : words[pair / 2] & 0x00ff00ff, 0};
  } else if constexpr (kBits == 2) {
    const int place = pair % 4 * 2;
    return {words[pair / 8] >> pair % 8 / 4 * 8 & 0x00030003 << place, place};
  } else {  // a half holds five codes, and a bit of the sixteenth of every three words
    const uint32_t* three = words + pair / 16 * 3;
    if (pair % 16 == 15)
      return {(three[0] >> 15 & 0x00010001) | (three[1] >> 14 & 0x00020002) | (three[2] >> 13 & 0x00040004),
              0};
    const int index = pair % 16 % 5, place = index % 2 * 3;
    return {three[pair % 16 / 5] >> index / 2 * 6 & 0x00070007 << place, place};
  }
}

// A small float's bits, put at the bottom of T's exponent and the top of its mantissa, are that number
// divided by a power of two. That holds for subnormals too.
inline constexpr uint32_t kSigns = 0x80008000;

template <class T>
inline constexpr int kFp8Shortfall = kIsHalf<T> ? 8 : 120;

// Bytes 0 and 2 of a word are one pair, and bytes 1 and 3 the next.
template <class T>
AWQ_DEVICE uint32_t fp8_pair(const uint32_t* words, int pair) {
  const uint32_t on_top = pair % 2 ? words[pair / 2] : words[pair / 2] << 8;
  return (on_top & kSigns) | (on_top >> (kIsHalf<T> ? 1 : 4) & (kIsHalf<T> ? 0x3f803f80 : 0x07f007f0));
}

// Its shortfall is 2^14 in float16, and 2^126 in bfloat16. There a code takes bits 15 and 8 to 6. Three pairs
// of a word lie so, each rotated by three more bits. The fourth is stored in the bits left, as the numbers
// that one multiplication spreads to it in either type.
template <class T>
AWQ_DEVICE uint32_t fp4_pair(const uint32_t* words, int pair) {
  constexpr uint32_t kCodes = kIsHalf<T> ? 0x8e008e00 : 0x81c081c0;
  const uint32_t word = words[pair / 4];
  const int index = pair % 4;
  if (index == 3) return (word & 0x001b001b) * (kIsHalf<T> ? 0x1280 : 0x1050) & kCodes;
  if constexpr (!kIsHalf<T>) return (index ? rotate_right(word, 3 * index) : word) & kCodes;
  // float16 has its magnitudes three bits nearer to the signs. One merge brings two pairs there.
  const uint32_t rotated = rotate_right(word, 3);
  if (index == 2) return ptx::merge<kSigns>(rotate_right(word, 6), rotated) & kCodes;
  return ptx::merge<0x90009000>(rotated, word) << (index ? 0 : 3) & kCodes;
}

// What FP4's decoders leave for a column's scale to make up, so that their products fill float16's range.
template <Number kNumber>
inline constexpr float kTiledColumnFactor = kNumber == Number::kMxfp4   ? 0.5f
                                            : kNumber == Number::kNvfp4 ? 128
                                                                        : 1;

// An integer group's word is a float whose lowest byte has made way for the zero point.
AWQ_DEVICE float scale_in(uint32_t word) { return __uint_as_float(word & ~0xffu); }

}  // namespace awq
