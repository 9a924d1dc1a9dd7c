// The AWQ GEMM layout on tensor cores, with no repack.
//
// Read as 16-bit elements, the packed matrix holds four columns in each. A transposing ldmatrix therefore
// leaves rows k and k + 1 of four columns in every register: four A-operand registers, one per nibble.
// With g = lane / 4, slot s is the warp's column 8 (g / 2) + 2 s + g % 2.
#pragma once

#include "core/tensor_map.cuh"
#include "layouts/awq_gemm.h"
#include "layouts/nibbles.cuh"
#include "layouts/weight_tile.cuh"
#include "matmul/tiles.h"
#include "ptx/async_copy.cuh"
#include "ptx/mma.cuh"
#include "ptx/tma.cuh"

namespace awq {

template <int kWarps>
struct WeightTile<AwqGemm, kWarps> {
  static constexpr int kColumns = kWarps * kWarpColumns, kWords = kColumns / 8, kThreads = 32 * kWarps;

  uint4 codes[kStageDepth][kWarps];
  uint4 scales[kChunksPerStage][kWords];  // a row for each group that the stage touches
  uint32_t zeros[kChunksPerStage][kWords];

  // Filling by the block's own threads.

  AWQ_DEVICE void copy(const AwqGemm& w, int row, int column, int group, int groups) {
    const int words = w.words(), first_word = column / 8;
    if (words % 4 == 0) {
      const int vector = threadIdx.x % kWarps, top = threadIdx.x / kWarps, word = first_word + 4 * vector;
      const uint32_t* from = w.codes + int64_t{row + top} * words + word;
      const int rows_left = word < words ? w.k - row - top : 0;
#pragma unroll
      for (int i = 0; i < kStageDepth; i += 32, from += int64_t{32} * words) {
        ptx::copy_async(&codes[top + i][swizzle<kWarps>(top, vector)], from, i < rows_left);
      }
    } else {  // rows are aligned to a word only
      const int offset = threadIdx.x % kWords, word = first_word + offset;
#pragma unroll 1
      for (int i = threadIdx.x / kWords; i < kStageDepth; i += kThreads / kWords) {
        auto* to = reinterpret_cast<uint32_t*>(&codes[i][swizzle<kWarps>(i, offset / 4)]) + offset % 4;
        ptx::copy_word_async(to, w.codes + int64_t{row + i} * words + word, row + i < w.k && word < words);
      }
    }
    if (const int i = threadIdx.x / kWords, offset = threadIdx.x % kWords; i < groups) {
      const int64_t at = int64_t{group + i} * words + first_word + offset;
      const bool valid = int64_t{group + i} * w.group_size < w.k && first_word + offset < words;
      ptx::copy_async(&scales[i][offset], static_cast<const uint4*>(w.scales) + at, valid);
      ptx::copy_word_async(&zeros[i][offset], w.zeros + at, valid);
    }
  }

  static AWQ_DEVICE void prefetch(const AwqGemm& w, int row, int rows, int column) {
    constexpr int kPieces = kWords / 16;  // of 64 bytes
    const int word = column / 8 + threadIdx.x % kPieces * 16,
              end = word < w.words() ? min(w.k, row + rows) : 0;
    for (int i = row + threadIdx.x / kPieces; i < end; i += kThreads / kPieces) {
      ptx::prefetch_to_l2(w.codes + int64_t{i} * w.words() + word);
    }
  }

  // Filling by the tensor memory accelerator, which needs n to be a multiple of 32.

  struct Maps {
    CUtensorMap codes, scales, zeros;
  };

  static Maps make_maps(const AwqGemm& w, int groups) {
    return {make_tensor_map(w.codes, {w.n / 4, w.k}, w.n / 4, {kColumns / 4, kStageDepth}, true),
            make_tensor_map(w.scales, {w.n, w.groups()}, w.n, {kColumns, groups}, false),
            make_tensor_map(w.zeros, {w.n / 4, w.groups()}, w.n / 4, {kColumns / 4, groups}, false)};
  }

  static AWQ_DEVICE int copied_bytes(int groups) {
    return sizeof(codes) + groups * (sizeof(scales[0]) + sizeof(zeros[0]));
  }

  AWQ_DEVICE void copy(const Maps& maps, int row, int column, int group, ptx::Barrier& done,
                       uint64_t policy) {
    ptx::copy_tile(codes, maps.codes, column / 4, row, done, policy);
    ptx::copy_tile(scales, maps.scales, column, group, done, policy);
    ptx::copy_tile(zeros, maps.zeros, column / 4, group, done, policy);
  }

  static AWQ_DEVICE void prefetch(const Maps& maps, int row, int column, int group) {
    ptx::prefetch_tile(maps.codes, column / 4, row);
    ptx::prefetch_tile(maps.scales, column, group);
    ptx::prefetch_tile(maps.zeros, column / 4, group);
  }

  // Decoding.

  struct Packed {
    uint32_t eight_rows[kChunkDepth / 8];
  };

  AWQ_DEVICE Packed load_chunk(int chunk, int warp, int lane) const {
    Packed packed;
    ptx::load_matrices_transposed(packed.eight_rows,
                                  &codes[chunk * kChunkDepth + lane][swizzle<kWarps>(lane, warp)]);
    return packed;
  }

  // Biased like the codes.
  template <class T>
  AWQ_DEVICE SlotPairs load_zeros(int group, int warp, int lane) const {
    const uint32_t nibbles = own_half_twice(zeros[group][4 * warp + lane / 8], lane);
    return {{biased_nibbles<T>(nibbles, 0), biased_nibbles<T>(nibbles, 1), biased_nibbles<T>(nibbles, 2),
             biased_nibbles<T>(nibbles, 3)}};
  }

  AWQ_DEVICE SlotPairs load_scales(int group, int warp, int lane) const {
    const uint4 v = scales[group][4 * warp + lane / 8];
    return {{own_half_twice(v.x, lane), own_half_twice(v.y, lane), own_half_twice(v.z, lane),
             own_half_twice(v.w, lane)}};
  }

  static AWQ_DEVICE uint32_t own_half_twice(uint32_t word, int lane) {
    return __byte_perm(word, 0, lane & 4 ? 0x3232 : 0x1010);
  }

  // code - zero for rows 8 * eighth + 2 * (lane % 4) and the next, in one slot.
  template <class T>
  static AWQ_DEVICE uint32_t decode(const Packed& packed, const SlotPairs& zeros, int eighth, int slot) {
    return Pair<T>::sub(biased_nibbles<T>(packed.eight_rows[eighth], slot), zeros.slot[slot]);
  }

  // Turns sums[slot][token parity] for eight tokens into whole octets; see octet_token and octet_column.
  static AWQ_DEVICE Octet gather(const float (&sums)[kSlots][2], int lane) {
    const bool odd = lane & 4;
    Octet octet;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const float theirs = __shfl_xor_sync(0xffffffff, odd ? sums[slot][0] : sums[slot][1], 4);
      octet.value[2 * slot] = odd ? theirs : sums[slot][0];
      octet.value[2 * slot + 1] = odd ? sums[slot][1] : theirs;
    }
    return octet;
  }

  static AWQ_DEVICE int octet_token(int lane) { return lane % 4 * 2 + lane / 4 % 2; }
  static AWQ_DEVICE int octet_column(int lane) { return lane / 8 * 8; }
};

}  // namespace awq
