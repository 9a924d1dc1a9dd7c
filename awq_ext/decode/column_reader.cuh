// What a layout gives the portable kernels: one thread's weights in eight neighbouring columns, an *octet*,
// a chunk of rows at a time.
#pragma once

#include "core/numeric.cuh"
#include "layouts/traits.h"

#define AWQ_COLUMN_READER  // a layout's header defines its reader only if it is included after this one

namespace awq {

// The compiler must have the value by here, and knows nothing of it afterwards.
template <class T>
AWQ_DEVICE void pin(T& value) {
#if AWQ_HIP
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+r"(value));
#endif
}

// The 4-bit codes of an octet's chunk, in the layout's own order.
struct alignas(16) OctetWords {
  uint32_t word[kChunkDepth];

  AWQ_DEVICE void set_vector(int index, uint4 v) {
    word[4 * index] = v.x, word[4 * index + 1] = v.y, word[4 * index + 2] = v.z, word[4 * index + 3] = v.w;
  }
};

// A weight is code * scale + offset if the layout kHasOffsets, and otherwise (code - zero) * scale. Zeros are
// `biased`.
struct OctetGroup {
  Octet scales, zeros, offsets;
};

// A 4-bit layout's plain form. Columns past n and rows past k may hold anything. The two that fetch only
// load, so that their loads are in flight together.
//
//   kRunsAlongK                      whether a column's chunks are neighbours in memory
//   fetch(w, chunk, octet)           OctetWords
//   fetch_group(w, group, octet)     a PackedGroup
//   code(words, row, column)         one of the codes, `biased`
//   unpack<Scale>(packed, group)     an OctetGroup
template <class Layout>
struct NibbleColumns;

// 128 + a nibble, made without the slow integer-to-float unit. Times a 16-bit scale, it is still exact.
inline constexpr float kNibbleBias = 128;

AWQ_DEVICE float biased(uint32_t word, int index) {
  constexpr uint32_t kBiasBits = 0x43000000;
  if constexpr (kIsHip) return float(word >> 4 * index & 0xf) + kNibbleBias;
  // Four nibbles share each mask, which leaves one instruction for each.
  return __uint_as_float(__byte_perm(word >> index % 2 * 4 & 0x0f0f0f0f, kBiasBits, 0x7044 | index / 2 << 8));
}

template <class Layout, class Scale>
struct ColumnReader {
  using Columns = NibbleColumns<Layout>;
  static constexpr bool kRunsAlongK = Columns::kRunsAlongK;

  struct Packed {
    OctetWords words;
    typename Columns::PackedGroup group;  // of the first row
    int group_index;
  };

  static AWQ_DEVICE Packed fetch(const Layout& w, int chunk, int octet) {
    pin(octet);  // or its addresses would be worked out before the caller's loop, and spill
    const int index = unsigned(chunk * kChunkDepth) / w.group_size;
    const auto group = Columns::fetch_group(w, index, octet);
    return {Columns::fetch(w, chunk, octet), group, index};
  }

  // Calls use(chunk, row, weights, counts), where `row` is within that chunk. Each row of W counts in one
  // call, for one `chunk` of its stage. Calls that do not count spare a branch for every row.
  // Unless kKeepsSignOfZero, a weight takes one instruction less.
  template <bool kKeepsSignOfZero, class Use>
  static AWQ_DEVICE void decode(const Layout& w, Packed packed, int chunk, int octet, Use use) {
    constexpr int kRowsPerBranch = 8;
    const int top = chunk * kChunkDepth, bottom = min(top + kChunkDepth, w.k);
#pragma unroll 1
    for (int begin = top, index = packed.group_index;;) {
      // Or the compiler would decode before this loop, and spill.
      pin(chunk), pin(octet);
#pragma unroll
      for (uint32_t& word : packed.words.word) pin(word);
      const OctetGroup group = Columns::template unpack<Scale>(packed.group, index);
      Octet negated_zeros;
#pragma unroll
      for (int j = 0; j < 8; ++j) negated_zeros.value[j] = -group.zeros.value[j] * group.scales.value[j];
      const auto weight = [&](int row, int j) {
        const float code = Columns::code(packed.words, row, j), scale = group.scales.value[j];
        if constexpr (Columns::kHasOffsets) return fmaf(code - kNibbleBias, scale, group.offsets.value[j]);
        // A bfloat16 scale times the bias could overflow.
        return kKeepsSignOfZero || !kIsHalf<Scale> ? (code - group.zeros.value[j]) * scale
                                                   : fmaf(code, scale, negated_zeros.value[j]);
      };

      const int end = min(bottom, ++index * w.group_size);
      const uint32_t counting = ~0u >> (kChunkDepth - (end - begin)) << (begin - top);
#pragma unroll
      for (int first = 0; first < kChunkDepth; first += kRowsPerBranch) {
        if ((counting >> first & ((1 << kRowsPerBranch) - 1)) == 0) continue;
#pragma unroll
        for (int row = first; row < first + kRowsPerBranch; ++row) {
          Octet weights;
#pragma unroll
          for (int j = 0; j < 8; ++j) weights.value[j] = weight(row, j);
          use(chunk, row, weights, counting >> row & 1);
        }
      }
      if (end == bottom) return;
      begin = end, packed.group = Columns::fetch_group(w, index, octet);
    }
  }
};

// The groups of the two layouts that have a row of scales, and a row of zero points, for each.
struct GroupRow {
  uint4 scales;
  uint32_t zeros;

  template <class Layout>
  static AWQ_DEVICE GroupRow fetch(const Layout& w, int group, int octet) {
    const int64_t at = int64_t{group} * (w.n / 8) + octet;
    return {static_cast<const uint4*>(w.scales)[at], w.zeros[at]};
  }
};

}  // namespace awq
