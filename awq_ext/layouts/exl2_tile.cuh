// The EXL2 layout on tensor cores, with no repack. The chunks of a stage may lie anywhere and their height
// follows their width, so each has a warp that looks it up and copies it.
#pragma once

#include "core/tensor_map.cuh"
#include "layouts/exl2_decoder.cuh"
#include "layouts/quads.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/tma.cuh"

namespace awq {

template <int kWarps>
struct WeightTile<Exl2, kWarps> : TileDefaults, QuadColumns {
  static constexpr int kColumns = kWarps * kWarpColumns, kMostBits = widest_bits(Format::kExl2);
  static constexpr int kCopyWarps = kChunksPerStage;
  static constexpr bool kGroupFollowsStep = false;

  uint32_t scales[kChunksPerStage][32];
  Exl2::Chunk chunks[kChunksPerStage];
  // Swizzled lines of a warp's columns. Last, since a plan leaves room only for the matrix's widest codes.
  alignas(1024) uint4 codes[kChunksPerStage * (kMostBits * kWarps + 1)][8];

  // The spare line after each chunk gives the four different swizzles.
  static AWQ_DEVICE int line(int bits, int chunk, int row, int warp) {
    return chunk * (bits * kWarps + 1) + row * kWarps + warp;
  }

  struct Cursor : QuadCursor {
    int chunk, scales, words;  // the last two are byte offsets; `words` is for a chunk of no height

    AWQ_DEVICE Cursor(void* memory, int warp, int lane)
        : QuadCursor(memory, warp, lane),
          chunk(kept(lane % 4, lane)),
          scales(kept(chunk * sizeof(WeightTile::scales[0]) + 2 * quad, lane)),
          words(kept(16 * (8 * line(0, chunk, 0, warp) + swizzle<8>(line(0, chunk, 0, warp), quad % 8)),
                     lane)) {}
  };

  struct Site {
    int stage, chunk, first_row, group, bits, column;
  };

  // A warp holds its chunk's entries for 32 stages, one in each lane.
  class Locator {
   public:
    AWQ_DEVICE Site operator()(const Exl2& w, Corner corner) {
      const unsigned stage = unsigned(corner.row) / kStageDepth;
      if (__builtin_expect(stage - first_ >= 32, 0)) {
        first_ = stage;
        held_ = w.chunks[kChunksPerStage * min(stage + threadIdx.x % 32, w.k / kStageDepth - 1) + chunk_];
      }
      const auto field = [&](int value) { return from_lane(value, stage - first_); };
      return {int(stage),        chunk_,       field(held_.first_row), field(held_.group),
              field(held_.bits), corner.column};
    }

   private:
    int chunk_ = from_lane(threadIdx.x / 32 % kChunksPerStage, 0);
    unsigned first_ = 1u << 31;
    Exl2::Chunk held_;
  };

  AWQ_DEVICE void copy(const Exl2& w, const Site& site) {
    static_assert(kColumns == 4 * 32);
    const int lane = threadIdx.x % 32, column = site.column + 4 * lane;
#pragma unroll 1
    for (int row = 0; row < site.bits; ++row) {
      const int to = line(site.bits, site.chunk, row, lane / 8);
      ptx::copy_async(&codes[to][swizzle<8>(to, lane % 8)], w.row(site.first_row + row) + column,
                      column < w.n);
    }
    if (const int word = site.column / 8 + lane; lane < kColumns / 8) {
      ptx::copy_word_async(&scales[site.chunk][lane], w.scales + int64_t{site.group} * (w.n / 8) + word,
                           word < w.n / 8);
    }
    if (lane == 0)
      ptx::copy_async(reinterpret_cast<uint4*>(chunks + site.chunk),
                      w.chunks + kChunksPerStage * site.stage + site.chunk, true);
  }

  static AWQ_DEVICE void prefetch(const Exl2& w, const Site& site) {
    const int row = threadIdx.x % 32 / kWarps, column = site.column + threadIdx.x % kWarps * kWarpColumns;
    if (row < site.bits && column < w.n) ptx::prefetch_to_l2(w.row(site.first_row + row) + column);
  }

  struct Maps {
    CUtensorMap codes[kMostBits - 1];  // from two bits up
    CUtensorMap scales, chunks;
  };

  static Maps make_maps(const Exl2& w, int /*groups*/) {
    Maps maps;
    for (int bits = 2; bits <= kMostBits; ++bits) {
      maps.codes[bits - 2] = make_tensor_map(
          w.codes, {{64, 64}, {w.n / 32, kWarps, 64}, {w.word_rows, bits, int64_t{2} * w.n}}, true);
    }
    maps.scales = make_tensor_map(w.scales, {{w.n / 4, kColumns / 4}, {w.groups, 1, w.n / 4}}, false);
    constexpr int kEntries = sizeof(WeightTile::chunks) / 2;
    maps.chunks = make_tensor_map(w.chunks, {{kEntries, kEntries}, {w.k / kStageDepth, 1, kEntries}}, false);
    return maps;
  }

  AWQ_DEVICE void copy(const Maps& maps, const Site& site, ptx::Barrier& done, uint64_t policy) {
    if (!ptx::elect_one()) return;
    const bool is_last = site.chunk == kChunksPerStage - 1;
    done.arrive_expecting(site.bits * kColumns * 4 + kColumns / 2 + (is_last ? sizeof(chunks) : 0));
    if (is_last) ptx::copy_tile(chunks, maps.chunks, 0, site.stage, done, ptx::cache_policy(false));
    ptx::copy_tile(codes[line(site.bits, site.chunk, 0, 0)], maps.codes[site.bits - 2], 0, site.column / 32,
                   site.first_row, done, policy);
    ptx::copy_tile(scales[site.chunk], maps.scales, site.column / 4, site.group, done, policy);
  }

  static AWQ_DEVICE void prefetch(const Maps& maps, const Site& site) {
    if (!ptx::elect_one()) return;
    ptx::prefetch_tile(maps.codes[site.bits - 2], 0, site.column / 32, site.first_row);
    ptx::prefetch_tile(maps.scales, site.column / 4, site.group);
    ptx::prefetch_map(maps.chunks);
  }

  // Through a shuffle, so that the compiler sees no divergence.
  AWQ_DEVICE int bits() const { return from_lane(chunks[0].bits, 0); }

  template <class Mode, class Use>
  AWQ_DEVICE void with_decoder(const Cursor& cursor, Use use) const {
    const auto as = [&](auto bits) AWQ_INLINE {
      use(Exl2Decoder<WeightTile, typename Mode::Value, decltype(bits)::value, Mode::kScaleWeights>(*this,
                                                                                                    cursor));
    };
    const int bits = this->bits();
    if (bits == 4) return as(Constant<4>{});
    if (bits == 3) return as(Constant<3>{});
    if (bits == 5) return as(Constant<5>{});
    if (bits == 6) return as(Constant<6>{});
    if (bits == 2) return as(Constant<2>{});
    as(Constant<8>{});
  }

  // Moving four lines on flips the swizzle's top bit.
  AWQ_DEVICE uint4 load_words(int bits, int row, const Cursor& cursor) const {
    const int lines = cursor.chunk * bits * kWarps, flip = (lines + row * kWarps) % 8 * 16;
    return at_byte<uint4>(codes[row * kWarps],
                          (kWarps == 8 ? cursor.words : cursor.words ^ flip) + 128 * lines);
  }

  AWQ_DEVICE SlotFloats load_scales(float factor, const Cursor& cursor) const {
    const uint32_t nibbles = at_byte<uint16_t>(scales, cursor.scales);
    const float unit = chunks[cursor.chunk].scale_max * factor;
    SlotFloats result;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      // The nibble is dropped into a float whose last place there is worth 1.
      const uint32_t bias = (127 + 23 - 4 * slot) << 23;
      const float root = __uint_as_float(ptx::mask_and_set(nibbles, 0xf << 4 * slot, bias)) -
                         float((1 << (23 - 4 * slot)) - 1);
      result.slot[slot] = root * root * unit;
    }
    return result;
  }
};

}  // namespace awq
