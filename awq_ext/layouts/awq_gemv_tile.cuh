// The AWQ GEMV layout on tensor cores, with no repack. A chunk of a column is one 16-byte vector.
#pragma once

#include "core/tensor_map.cuh"
#include "layouts/awq_gemv_cursor.cuh"
#include "layouts/nibble_decoder.cuh"
#include "layouts/quads.cuh"
#include "ptx/mma.cuh"
#include "ptx/tma.cuh"

namespace awq {

template <int kWarps>
struct WeightTile<AwqGemv, kWarps> : TileDefaults, QuadColumns {
  static constexpr int kQuads = 8 * kWarps;
  static constexpr bool kCanInterleave = true;

  uint4 codes[kSlots][kQuads][kChunksPerStage];

  struct Cursor : AwqGemvCursor {
    int matrix_row, own_row;  // byte offsets of chunk 0: for this lane's part of ldmatrix, and in slot 0

    AWQ_DEVICE Cursor(void* memory, int warp, int lane)
        : AwqGemvCursor(memory, warp, lane),
          matrix_row(kept(offset(lane / 8, quad_of(lane)), lane)),
          own_row(kept(offset(0, quad), lane)) {}

    static AWQ_DEVICE int offset(int slot, int quad) {
      return 16 * (4 * (slot * kQuads + quad) + swizzle<4>(quad, 0));
    }
  };

  AWQ_DEVICE void copy(const AwqGemv& w, Corner corner) {
    constexpr int kColumnsPerPass = kCopyThreads / kChunksPerStage;
    const int chunk = threadIdx.x % kChunksPerStage, first = threadIdx.x / kChunksPerStage;
    const int row = corner.row + chunk * kChunkDepth, words = w.k / 8;
    const uint32_t* from = w.codes + int64_t{corner.column + first} * words + row / 8;
    const int columns_left = row < w.k ? w.n - corner.column - first : 0;
#pragma unroll
    for (int i = 0; i < 4 * kQuads; i += kColumnsPerPass, from += int64_t{kColumnsPerPass} * words) {
      ptx::copy_async(&codes[first % 4][(first + i) / 4][swizzle<4>(first / 4, chunk)], from,
                      i < columns_left);
    }
  }

  static AWQ_DEVICE void prefetch(const AwqGemv& w, Corner corner) {
    static_assert(4 * kQuads == kCopyThreads);
    const int column = corner.column + threadIdx.x;
    if (column < w.n) ptx::prefetch_to_l2(w.codes + int64_t{column} * (w.k / 8) + corner.row / 8);
  }

  struct Maps {
    CUtensorMap codes;
  };

  static Maps make_maps(const AwqGemv& w, int /*groups*/) {
    return {make_tensor_map(
        w.codes, {{w.k / 4, kStageDepth / 4}, {w.n / 4, kQuads, w.k}, {kSlots, kSlots, w.k / 4}}, true)};
  }

  AWQ_DEVICE void copy(const Maps& maps, Corner corner, ptx::Barrier& done, uint64_t policy) {
    done.arrive_expecting(sizeof(codes));
    ptx::copy_tile(codes, maps.codes, corner.row / 4, corner.column / 4, 0, done, policy);
  }

  static AWQ_DEVICE void prefetch(const Maps& maps, Corner corner) {
    ptx::prefetch_tile(maps.codes, corner.row / 4, corner.column / 4, 0);
  }

  template <class Mode, class Use>
  AWQ_DEVICE void with_decoder(const Cursor& cursor, Use use) const {
    use(NibbleDecoder<Mode, kRowPacking<Mode>, WeightTile>(*this, cursor));
  }

  AWQ_DEVICE ChunkWords load_chunk(int chunk, const Cursor& cursor) const {
    ChunkWords words;
    ptx::load_matrices(words.word, &at_byte<uint4>(codes, cursor.matrix_row ^ 16 * chunk));
    return words;
  }

  AWQ_DEVICE WholeChunk load_whole_chunk(int chunk, const Cursor& cursor) const {
    WholeChunk whole;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const uint4 v = at_byte<uint4>(codes[slot], cursor.own_row ^ 16 * chunk);
      whole.eighth[0].word[slot] = v.x, whole.eighth[1].word[slot] = v.y;
      whole.eighth[2].word[slot] = v.z, whole.eighth[3].word[slot] = v.w;
    }
    return whole;
  }

  AWQ_DEVICE uint32_t load_zeros(int group, const Cursor& cursor) const { return cursor.at(group).zeros; }

  AWQ_DEVICE SlotPairs load_scales(int group, const Cursor& cursor) const {
    return each_twice(cursor.at(group).scales);
  }
};

}  // namespace awq
