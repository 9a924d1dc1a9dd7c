// The layouts that a loader repacks into: each thread's codes lie ready for it, and a block's stage is one
// run of memory. They differ only in their number type. docs/reference/format.md defines them.
//
//   codes   [stage][octet][piece][8 lanes] of 16 bytes, with as many pieces as a code has bits
//
// Lane l of an octet has its columns 4 (l / 4) + s as fragments s. Its pair 8 t + 2 s + h is that column's
// rows 16 t + 8 h + 2 (l % 4) and the next. decode/tiled_codes.cuh says where a pair's bits lie.
#pragma once

#include "layouts/traits.h"

namespace awq {

enum class Number { kInt8, kInt3, kInt2, kFp8, kMxfp4, kNvfp4 };  // the ops number them so

struct alignas(16) Vector {
  uint32_t words[4];
};

inline constexpr Packing kTiledPacking = [] {
  Packing packing;
  packing.has_few_tiles = packing.pads_k = packing.crowds_mma = packing.crowds_producer = true;
  packing.most_tall_stages = 3;
  packing.stages_per_lead = 10;
  return packing;
}();

// Contiguous arrays, each aligned to 16 bytes.
template <Number kNumber>
struct Tiled {
  // FP4 has a byte for each short block of rows. The others have a word for each group.
  static constexpr int kBlocksPerStage = kNumber == Number::kMxfp4 ? 4 : kNumber == Number::kNvfp4 ? 8 : 0;
  static constexpr int kBits = kBlocksPerStage            ? 4
                               : kNumber == Number::kInt3 ? 3
                               : kNumber == Number::kInt2 ? 2
                                                          : 8;
  static constexpr int kOctetVectors = 8 * kBits;
  // Trimming gives 8-bit codes a third stage in half of an SM's shared memory.
  static constexpr LayoutTraits kTraits{
      {kBits, kBits},
      {kBlocksPerStage ? 2 * kBlocksPerStage : 32, 0, false, true, kBits == 8},
      kTiledPacking};

  const Vector* codes;
  const uint32_t* scales;      // [groups, n], or for FP4 [stages, n / 4, blocks]
  const float* column_scales;  // [n]; the portable kernels take null for ones
  int k, n, group_size;        // for FP4, the group size is k
  int scale_rows;              // the first axis of `scales`

  AWQ_HOST_DEVICE int stacked_rows() const { return round_up(k, kStageDepth); }
  AWQ_HOST_DEVICE int groups() const { return scale_rows; }

  AWQ_HOST_DEVICE const Vector* codes_at(int stage, int column) const {
    return codes + (int64_t{stage} * (n / 8) + column / 8) * kOctetVectors;
  }
  // `row` is a group, or for FP4 a stage.
  AWQ_HOST_DEVICE const uint32_t* scales_at(int row, int column) const {
    const int64_t at = int64_t{row} * n + column;
    return scales + (kBlocksPerStage ? at / 4 * kBlocksPerStage : at);
  }

  // Where experts follow this one in memory: one of them, and the first so many as one tall matrix.
  AWQ_HOST_DEVICE Tiled expert(int index) const {
    return {codes_at(index * (stacked_rows() / kStageDepth), 0),
            scales_at(index * scale_rows, 0),
            column_scales + int64_t{index} * n,
            k,
            n,
            group_size,
            scale_rows};
  }
  Tiled stacked(int experts) const {
    return {codes, scales, column_scales, experts * stacked_rows(), n, group_size, experts * scale_rows};
  }
};

using TiledInt8 = Tiled<Number::kInt8>;
using TiledInt3 = Tiled<Number::kInt3>;
using TiledInt2 = Tiled<Number::kInt2>;
using TiledFp8 = Tiled<Number::kFp8>;
using TiledMxfp4 = Tiled<Number::kMxfp4>;
using TiledNvfp4 = Tiled<Number::kNvfp4>;

}  // namespace awq

#ifdef AWQ_COLUMN_READER
#include "decode/tiled_reader.cuh"
#endif

#ifdef AWQ_WEIGHT_TILE
#include "decode/tiled_decoders.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/tma.cuh"

namespace awq {

template <Number kNumber, int kWarps, bool kMayInterleave>
struct WeightTile<Tiled<kNumber>, kWarps, kMayInterleave> : TileDefaults {
  using Layout = Tiled<kNumber>;
  static constexpr int kColumns = kWarps * kWarpColumns, kQuads = kColumns / 4;
  static constexpr int kBlocks = Layout::kBlocksPerStage, kVectors = kColumns / 8 * Layout::kOctetVectors;

  template <class T>
  static constexpr int kMostTokensScalingAccumulators = kBlocks ? 0 : 64;
  static constexpr bool kGroupFollowsStep = kBlocks == 0, kCrossesStages = true, kCopiesRuns = true;
  static constexpr bool kMayScaleLast = kNumber == Number::kFp8;  // which mostly has a scale for each column

  uint4 codes[kVectors];
  // Of four columns each: a row for each group that the stage touches, or each quad's blocks in a run.
  uint4 scales[kQuads * (kBlocks ? kBlocks / 4 : kChunksPerStage)];

  struct Cursor : PlainCursor {
    int own_codes, own_scales;  // in bytes

    AWQ_DEVICE Cursor(void* memory, int warp, int lane)
        : PlainCursor(memory, warp, lane),
          own_codes(kept(16 * ((4 * warp + lane / 8) * Layout::kOctetVectors + lane % 8), lane)),
          own_scales(kept((8 * warp + lane / 4) * (kBlocks ? 4 * kBlocks : 16), lane)) {}
  };

  AWQ_DEVICE void copy(const Layout& w, Corner corner) {
    const int stage = corner.row / kStageDepth, columns = columns_in(w, corner), thread = threadIdx.x;
    const auto* from = w.codes_at(stage, corner.column);
#pragma unroll
    for (int i = 0; i < kVectors; i += kCopyThreads)
      ptx::copy_async(&codes[i + thread], from + i + thread,
                      i + thread < columns / 8 * Layout::kOctetVectors);
    if constexpr (kBlocks > 0) {
      if (thread < kQuads * kBlocks / 4)
        ptx::copy_async(&scales[thread], w.scales_at(stage, corner.column) + 4 * thread,
                        16 * thread < columns * kBlocks);
    } else if (const int i = thread / kQuads, column = thread % kQuads * 4; i < corner.groups) {
      ptx::copy_async(&scales[thread], group_row(w, corner, i) + column, column < columns);
    }
  }

  static AWQ_DEVICE void prefetch(const Layout& w, Corner corner) {
    const int vector = 8 * threadIdx.x;
    if (vector < columns_in(w, corner) / 8 * Layout::kOctetVectors)
      ptx::prefetch_to_l2(w.codes_at(corner.row / kStageDepth, corner.column) + vector);
  }

  // Runs of memory need no tensor map.
  struct Maps {
    Layout w;
  };

  static Maps make_maps(const Layout& w, int /*groups*/) { return {w}; }

  // Columns past n keep whatever they held. Columns never mix, and those are not stored.
  AWQ_DEVICE void copy(const Maps& maps, Corner corner, ptx::Barrier& done, uint64_t policy) {
    const Layout& w = maps.w;
    const int stage = corner.row / kStageDepth, columns = columns_in(w, corner);
    const int code_bytes = columns * 2 * Layout::kOctetVectors, row_bytes = columns * (kBlocks ? kBlocks : 4);
    done.arrive_expecting(code_bytes + (kBlocks ? 1 : corner.groups) * row_bytes);
    ptx::copy_bytes(codes, w.codes_at(stage, corner.column), code_bytes, done, policy);
    if constexpr (kBlocks > 0) {
      ptx::copy_bytes(scales, w.scales_at(stage, corner.column), row_bytes, done, policy);
    } else {
#pragma unroll 1
      for (int i = 0; i < corner.groups; ++i)
        ptx::copy_bytes(scales + i * kQuads, group_row(w, corner, i), row_bytes, done, policy);
    }
  }

  static AWQ_DEVICE void prefetch(const Maps& maps, Corner corner) {
    const Layout& w = maps.w;
    const int stage = corner.row / kStageDepth, columns = columns_in(w, corner);
    ptx::prefetch_to_l2(w.codes_at(stage, corner.column), columns * 2 * Layout::kOctetVectors);
    ptx::prefetch_to_l2(kBlocks ? w.scales_at(stage, corner.column) : group_row(w, corner, 0),
                        columns * (kBlocks ? kBlocks : 4));
  }

  template <class Mode, class Use>
  AWQ_DEVICE void with_decoder(const Cursor& cursor, Use use) const {
    use(TiledDecoder<kNumber, Mode, WeightTile>(*this, cursor));
  }

  AWQ_DEVICE uint4 load_piece(int piece, const Cursor& cursor) const {
    return at_byte<uint4>(codes + 8 * piece, cursor.own_codes);
  }

  AWQ_DEVICE uint4 load_scales(int group, const Cursor& cursor) const {
    return at_byte<uint4>(scales + group * kQuads, cursor.own_scales);
  }

  // The scales of an even block and the next.
  AWQ_DEVICE uint2 load_blocks(int first, const Cursor& cursor) const {
    return at_byte<uint2>(reinterpret_cast<const uint32_t*>(scales) + first, cursor.own_scales);
  }

  // Of this thread's fragments, in a tile that starts at `column`.
  static AWQ_DEVICE const float* column_scales_at(const Layout& w, int column, int warp, int lane) {
    return w.column_scales + min(column + warp * kWarpColumns + lane / 4 * 4, w.n - 4);
  }
  static constexpr float kColumnFactor = kTiledColumnFactor<kNumber>;

  static AWQ_DEVICE uint4 to_octet(const uint32_t (&f)[kFragments], int /*lane*/) {
    return {__byte_perm(f[0], f[1], 0x5410), __byte_perm(f[2], f[3], 0x5410), __byte_perm(f[0], f[1], 0x7632),
            __byte_perm(f[2], f[3], 0x7632)};
  }

  static AWQ_DEVICE int octet_column(int lane) { return lane % 4 * 8; }

 private:
  static AWQ_DEVICE int columns_in(const Layout& w, Corner corner) {
    return min(kColumns, w.n - corner.column);
  }

  // Past the last group, any finite scales will do: x is zero there.
  static AWQ_DEVICE const uint32_t* group_row(const Layout& w, Corner corner, int index) {
    return w.scales_at(min(corner.group + index, w.scale_rows - 1), corner.column);
  }
};

}  // namespace awq
#endif
