// The EXL2 checkpoint layout. Each group has its own width, and each of its columns is a little-endian
// stream of codes running down the rows of words. A chunk of 32 codes fills `bits` words.
//
//   weight = (code - 2^(bits - 1)) * (scale nibble + 1)^2 * the group's scale_max
//
// Rows are stored permuted, so x is gathered anyway and their order is ours to choose. A table made with the
// handle lists four chunks of one width for each stage, and row 8 * pair + 2 * chunk + half of the stage is
// that chunk's code_number(bits, pair, half). kernels_py/_formats builds the table and the matching gather.
#pragma once

#include "layouts/format.h"

namespace awq {

// Contiguous arrays, each aligned to 16 bytes.
struct Exl2 {
  static constexpr Format kFormat = Format::kExl2;
  static constexpr int kPairs = kChunkDepth / 2;

  struct alignas(16) Chunk {
    int first_row, group, bits;
    float scale_max;
  };

  const uint32_t* codes;   // [word_rows, n]
  const uint32_t* scales;  // [groups, n / 8], lowest nibble first
  const Chunk* chunks;     // [k / 32]; finished long before any launch, so a kernel may read it early
  int k, n, word_rows, groups;

  // A pair's codes lie about 16 bits apart, so that one shift puts them in the two halves of a register.
  static AWQ_HOST_DEVICE constexpr int code_number(int bits, int pair, int half) {
    const int apart = (16 + bits / 2) / bits;
    return pair < kPairs / apart * apart ? pair / apart * 2 * apart + pair % apart + half * apart
                                         : 2 * pair + half;
  }

  // A group's last chunk may be short. What it reads past its end meets zeros in x.
  AWQ_HOST_DEVICE const uint32_t* row(int index) const {
    return codes + int64_t{index < word_rows ? index : word_rows - 1} * n;
  }
};

}  // namespace awq
