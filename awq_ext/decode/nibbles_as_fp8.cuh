// A chunk's 4-bit codes, less their zero points, as E4M3 operands of wgmma. Nothing is rounded: E4M3's
// subnormals and its lowest binade are evenly spaced, so a byte up to 15 stands for that number / 2^9.
//
// An operand's registers are those of two fragments, and each holds four rows. matmul/quantize.cu puts x in
// the order in which they come.
#pragma once

#include "decode/nibble_decoder.cuh"

namespace awq {

template <bool kWordsRunAlongK>
class NibblesAsFp8 {
 public:
  static constexpr float kFactor = 0x1p9f;

  // Takes what a tile's load_zeros gives.
  AWQ_DEVICE void enter(uint32_t zeros) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      zeros_[i] = __byte_perm(i % 2 ? high(zeros) : low(zeros), 0, i / 2 * 0x1111);
  }

  // Takes what a tile's load_chunk gives.
  AWQ_DEVICE ChunkWords decode(const ChunkWords& words, int operand) const {
    const uint32_t *word = words.word, first = zeros_[2 * operand], second = zeros_[2 * operand + 1];
    if constexpr (kWordsRunAlongK) {
      const uint32_t a = word[2 * operand], b = word[2 * operand + 1];
      return {
          {centre(low(a), first), centre(low(b), second), centre(high(a), first), centre(high(b), second)}};
    } else {
      const uint32_t bytes = 0x6240 + 0x1111 * operand;
      const uint32_t a = __byte_perm(word[0], word[1], bytes), b = __byte_perm(word[2], word[3], bytes);
      return {
          {centre(low(a), first), centre(high(a), second), centre(low(b), first), centre(high(b), second)}};
    }
  }

 private:
  static AWQ_DEVICE uint32_t low(uint32_t word) { return word & 0x0f0f0f0f; }
  static AWQ_DEVICE uint32_t high(uint32_t word) { return low(word >> 4); }

  // A borrow from the byte below changes a sign only where the magnitude is zero.
  static AWQ_DEVICE uint32_t centre(uint32_t codes, uint32_t zeros) {
    return ptx::mask_and_set(codes - zeros, 0x80808080, __vabsdiffu4(codes, zeros));
  }

  uint32_t zeros_[kFragments];  // in every byte
};

}  // namespace awq
