// The AWQ GEMM checkpoint layout. Eight neighbouring columns share a word:
//
//   nibble   7 6 5 4 3 2 1 0
//   column   7 5 3 1 6 4 2 0
//
//   W[k, n] = (code[k, n] - zero[k / group_size, n]) * scale[k / group_size, n]
#pragma once

#include "layouts/traits.h"

namespace awq {

inline constexpr Packing kAwqGemmPacking = [] {
  Packing packing;
  packing.has_every_tile = true;
  packing.most_tall_stages = 3;
  packing.stages_per_lead = 10;
  return packing;
}();

// Contiguous arrays, each aligned to 16 bytes.
struct AwqGemm {
  static constexpr LayoutTraits kTraits{kInt4, kScalesAndZeroPoints, kAwqGemmPacking};

  const uint32_t* codes;  // [k, n / 8]
  const uint32_t* zeros;  // [k / group_size, n / 8]
  const void* scales;     // [k / group_size, n], fp16 or bf16
  int k, n, group_size;

  AWQ_HOST_DEVICE int words() const { return n / 8; }
  AWQ_HOST_DEVICE int stacked_rows() const { return k; }
  AWQ_HOST_DEVICE int groups() const { return k / group_size; }

  // Where experts follow this one in memory: one of them, and the first so many as one tall matrix.
  AWQ_HOST_DEVICE AwqGemm expert(int64_t index) const {
    const int64_t rows = index * groups();
    return {codes + index * k * words(),
            zeros + rows * words(),
            static_cast<const uint16_t*>(scales) + rows * n,
            k,
            n,
            group_size};
  }
  AwqGemm stacked(int experts) const { return {codes, zeros, scales, experts * k, n, group_size}; }

  static AWQ_HOST_DEVICE int nibble_of(int column) { return column / 2 + column % 2 * 4; }
};

}  // namespace awq

// Without tensor cores.
#ifdef AWQ_COLUMN_READER
namespace awq {

template <>
struct NibbleColumns<AwqGemm> {
  static constexpr bool kHasOffsets = false;
  static constexpr bool kRunsAlongK = false;

  static AWQ_DEVICE OctetWords fetch(const AwqGemm& w, int chunk, int octet) {
    const int top = chunk * kChunkDepth;
    const uint32_t* from = w.codes + int64_t{top} * w.words() + octet;
    const int rows = w.k - top, pitch = w.words();
    OctetWords words{};
#pragma unroll
    for (int i = 0; i < kChunkDepth; ++i, from += pitch) {
      if (i < rows) words.word[i] = *from;
    }
    return words;
  }

  static AWQ_DEVICE float code(const OctetWords& words, int row, int column) {
    return biased(words.word[row], AwqGemm::nibble_of(column));
  }

  using PackedGroup = GroupRow;

  static AWQ_DEVICE GroupRow fetch_group(const AwqGemm& w, int group, int octet) {
    return GroupRow::fetch(w, group, octet);
  }

  template <class Scale>
  static AWQ_DEVICE OctetGroup unpack(const GroupRow& packed, int) {
    OctetGroup result{Octet::widen<Scale>(packed.scales)};
#pragma unroll
    for (int i = 0; i < 8; ++i) result.zeros.value[i] = biased(packed.zeros, AwqGemm::nibble_of(i));
    return result;
  }
};

}  // namespace awq
#endif

// On tensor cores, with no repack.
//
// Read as 16-bit elements, the packed matrix holds four columns in each. A transposing ldmatrix therefore
// leaves rows k and k + 1 of four columns in every register: four A-operand registers, one per nibble.
// With g = lane / 4, fragment s is the warp's column 8 (g / 2) + 2 s + g % 2.
#ifdef AWQ_WEIGHT_TILE
#include "decode/group_rows.cuh"
#include "decode/nibble_decoder.cuh"
#include "ptx/mma.cuh"

namespace awq {

template <int kWarps, bool kMayInterleave>
struct WeightTile<AwqGemm, kWarps, kMayInterleave> : TileDefaults {
  static constexpr int kColumns = kWarps * kWarpColumns, kWords = kColumns / 8;

  uint4 codes[kStageDepth][kWarps];
  GroupRows<kWarps> groups;

  struct Cursor : PlainCursor {
    int matrix_row;  // the byte offset that this lane gives ldmatrix for chunk 0
    int word;        // of a group's row, that holds this thread's columns
    int own_half;    // the byte permutation that takes its half of each of two words

    AWQ_DEVICE Cursor(void* memory, int warp, int lane)
        : PlainCursor(memory, warp, lane),
          matrix_row(kept(16 * (lane * kWarps + swizzle<kWarps>(lane, warp)), lane)),
          word(kept(4 * warp + lane / 8, lane)),
          own_half(kept(lane & 4 ? 0x7632 : 0x5410, lane)) {}
  };

  AWQ_DEVICE void copy(const AwqGemm& w, Corner corner) {
    const int words = w.words(), first_word = corner.column / 8, row = corner.row;
    if (words % 4 == 0) {
      constexpr int kRowsPerPass = kCopyThreads / kWarps;
      const int vector = threadIdx.x % kWarps, top = threadIdx.x / kWarps, word = first_word + 4 * vector;
      const uint32_t* from = w.codes + int64_t{row + top} * words + word;
      const int rows_left = word < words ? w.k - row - top : 0;
#pragma unroll
      for (int i = 0; i < kStageDepth; i += kRowsPerPass, from += int64_t{kRowsPerPass} * words) {
        ptx::copy_async(&codes[top + i][swizzle<kWarps>(top, vector)], from, i < rows_left);
      }
    } else {  // rows are aligned to a word only
      const int offset = threadIdx.x % kWords, word = first_word + offset;
#pragma unroll 1
      for (int i = threadIdx.x / kWords; i < kStageDepth; i += kCopyThreads / kWords) {
        auto* to = reinterpret_cast<uint32_t*>(&codes[i][swizzle<kWarps>(i, offset / 4)]) + offset % 4;
        ptx::copy_word_async(to, w.codes + int64_t{row + i} * words + word, row + i < w.k && word < words);
      }
    }
    groups.copy(w, corner);
  }

  static AWQ_DEVICE void prefetch(const AwqGemm& w, Corner corner) {
    static_assert(kWords * 4 <= 128 && kCopyThreads == kStageDepth);
    const int row = corner.row + threadIdx.x;
    if (row < w.k) ptx::prefetch_to_l2(w.codes + int64_t{row} * w.words() + corner.column / 8);
  }

  struct Maps {
    CUtensorMap codes;
    typename GroupRows<kWarps>::Maps groups;
  };

  static Maps make_maps(const AwqGemm& w, int groups) {
    return {make_tensor_map(w.codes, {{w.n / 4, kColumns / 4}, {w.k, kStageDepth, w.n / 4}}, true),
            GroupRows<kWarps>::make_maps(w, groups)};
  }

  AWQ_DEVICE void copy(const Maps& maps, Corner corner, ptx::Barrier& done, uint64_t policy) {
    done.arrive_expecting(sizeof(codes) + GroupRows<kWarps>::copied_bytes(corner.groups));
    ptx::copy_tile(codes, maps.codes, corner.column / 4, corner.row, done, policy);
    groups.copy(maps.groups, corner, done, policy);
  }

  static AWQ_DEVICE void prefetch(const Maps& maps, Corner corner) {
    ptx::prefetch_tile(maps.codes, corner.column / 4, corner.row);
    GroupRows<kWarps>::prefetch(maps.groups, corner);
  }

  template <class Mode, class Use>
  AWQ_DEVICE void with_decoder(const Cursor& cursor, Use use) const {
    use(NibbleDecoder<Mode, NibbleOrder::kNibbleIsFragment, WeightTile>(*this, cursor));
  }

  AWQ_DEVICE ChunkWords load_chunk(int chunk, const Cursor& cursor) const {
    ChunkWords words;
    ptx::load_matrices_transposed(words.word, &at_byte<uint4>(codes[chunk * kChunkDepth], cursor.matrix_row));
    return words;
  }

  AWQ_DEVICE uint32_t load_zeros(int group, const Cursor& cursor) const {
    const uint32_t word = groups.zeros[group][cursor.word];
    return __byte_perm(word, word, cursor.own_half);
  }

  AWQ_DEVICE FragmentPairs load_scales(int group, const Cursor& cursor) const {
    const uint4 v = groups.scales[group][cursor.word];
    return each_twice({__byte_perm(v.x, v.y, cursor.own_half), __byte_perm(v.z, v.w, cursor.own_half)});
  }

  static AWQ_DEVICE uint4 to_octet(const uint32_t (&fragments)[kFragments], int /*lane*/) {
    return {fragments[0], fragments[1], fragments[2], fragments[3]};
  }

  static AWQ_DEVICE int octet_column(int lane) { return lane % 4 * 8; }
};

}  // namespace awq
#endif
