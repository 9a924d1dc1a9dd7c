// The GPTQ layout on tensor cores, with no repack. One load brings a row of words for a thread's quad.
#pragma once

#include "layouts/gptq.h"
#include "layouts/group_rows.cuh"
#include "layouts/nibble_decoder.cuh"
#include "layouts/quads.cuh"

namespace awq {

template <int kWarps>
struct WeightTile<Gptq, kWarps> : TileDefaults, QuadColumns {
  static constexpr int kQuads = 8 * kWarps, kWordRows = kStageDepth / 8;
  static constexpr bool kCanInterleave = true;

  uint4 codes[kWarps][kWordRows][8];
  GroupRows<kWarps> groups;

  struct Cursor : QuadCursor {
    int own_row, first_row;  // byte offsets of the quad's words in rows lane % 4 and 0

    AWQ_DEVICE Cursor(void* memory, int warp, int lane)
        : QuadCursor(memory, warp, lane),
          own_row(kept(offset(lane % 4), lane)),
          first_row(kept(offset(0), lane)) {}

    AWQ_DEVICE int offset(int row) const {
      return 16 * ((warp * kWordRows + row) * 8 + swizzle<8>(row, quad % 8));
    }
  };

  AWQ_DEVICE void copy(const Gptq& w, Corner corner) {
    constexpr int kRowsPerPass = kCopyThreads / kQuads;
    const int quad = threadIdx.x % kQuads, top = threadIdx.x / kQuads, column = corner.column + 4 * quad;
    const uint32_t* from = w.codes + int64_t{corner.row / 8 + top} * w.n + column;
    const int rows_left = column < w.n ? (w.k - corner.row) / 8 - top : 0;
#pragma unroll
    for (int i = 0; i < kWordRows; i += kRowsPerPass, from += int64_t{kRowsPerPass} * w.n) {
      ptx::copy_async(&codes[quad / 8][top + i][swizzle<8>(top + i, quad % 8)], from, i < rows_left);
    }
    groups.copy(w, corner);
  }

  static AWQ_DEVICE void prefetch(const Gptq& w, Corner corner) {
    constexpr int kPieces = kCopyThreads / kWordRows;
    const int row = corner.row / 8 + threadIdx.x / kPieces;
    const int column = corner.column + threadIdx.x % kPieces * (4 * kQuads / kPieces);
    if (row < w.k / 8 && column < w.n) ptx::prefetch_to_l2(w.codes + int64_t{row} * w.n + column);
  }

  struct Maps {
    CUtensorMap codes;
    typename GroupRows<kWarps>::Maps groups;
  };

  static Maps make_maps(const Gptq& w, int groups) {
    return {make_tensor_map(w.codes,
                            {{64, 64}, {w.k / 8, kWordRows, int64_t{2} * w.n}, {w.n / 32, kWarps, 64}}, true),
            GroupRows<kWarps>::make_maps(w, groups)};
  }

  AWQ_DEVICE void copy(const Maps& maps, Corner corner, ptx::Barrier& done, uint64_t policy) {
    done.arrive_expecting(sizeof(codes) + GroupRows<kWarps>::copied_bytes(corner.groups));
    ptx::copy_tile(codes, maps.codes, 0, corner.row / 8, corner.column / 32, done, policy);
    groups.copy(maps.groups, corner, done, policy);
  }

  static AWQ_DEVICE void prefetch(const Maps& maps, Corner corner) {
    ptx::prefetch_tile(maps.codes, 0, corner.row / 8, corner.column / 32);
    GroupRows<kWarps>::prefetch(maps.groups, corner);
  }

  template <class Mode, class Use>
  AWQ_DEVICE void with_decoder(const Cursor& cursor, Use use) const {
    use(NibbleDecoder<Mode, kRowPacking<Mode>, WeightTile>(*this, cursor));
  }

  // So many rows below an offset of the cursor's.
  AWQ_DEVICE ChunkWords load_row(int offset, int rows) const {
    return bit_cast<ChunkWords>(uint4(at_byte<uint4>(codes, (offset ^ rows % 8 * 16) + rows * 128)));
  }

  AWQ_DEVICE ChunkWords load_chunk(int chunk, const Cursor& cursor) const {
    return load_row(cursor.own_row, 4 * chunk);
  }

  AWQ_DEVICE WholeChunk load_whole_chunk(int chunk, const Cursor& cursor) const {
    WholeChunk whole;
#pragma unroll
    for (int i = 0; i < 4; ++i) whole.eighth[i] = load_row(cursor.first_row, 4 * chunk + i);
    return whole;
  }

  AWQ_DEVICE uint32_t load_zeros(int group, const Cursor& cursor) const {
    return Gptq::zero_points(twice(cursor.nibbles(groups.zeros[group])));
  }

  AWQ_DEVICE SlotPairs load_scales(int group, const Cursor& cursor) const {
    return each_twice(cursor.values(groups.scales[group]));
  }
};

}  // namespace awq
