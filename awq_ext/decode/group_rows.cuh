// A stage's scales and zero points, where each group has a row of 16-bit scales and a row of nibbles.
#pragma once

#include "core/tensor_map.cuh"
#include "decode/weight_tile.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/tma.cuh"

namespace awq {

template <int kWarps>
struct GroupRows {
  static constexpr int kColumns = kWarps * kWarpColumns, kWords = kColumns / 8;

  uint4 scales[kChunksPerStage][kWords];  // a row for each group that the stage touches
  uint32_t zeros[kChunksPerStage][kWords];

  template <class Layout>
  AWQ_DEVICE void copy(const Layout& w, Corner corner) {
    const int i = threadIdx.x / kWords, offset = threadIdx.x % kWords, word = corner.column / 8 + offset;
    if (i >= corner.groups) return;
    const int64_t at = int64_t{corner.group + i} * (w.n / 8) + word;
    const bool valid = int64_t{corner.group + i} * w.group_size < w.k && word < w.n / 8;
    ptx::copy_async(&scales[i][offset], static_cast<const uint4*>(w.scales) + at, valid);
    ptx::copy_word_async(&zeros[i][offset], w.zeros + at, valid);
  }

  struct Maps {
    CUtensorMap scales, zeros;
  };

  template <class Layout>
  static Maps make_maps(const Layout& w, int groups) {
    return {make_tensor_map(w.scales, {{w.n, kColumns}, {w.groups(), groups, w.n}}, false),
            make_tensor_map(w.zeros, {{w.n / 4, kColumns / 4}, {w.groups(), groups, w.n / 4}}, false)};
  }

  static AWQ_DEVICE int copied_bytes(int groups) { return groups * (sizeof(scales[0]) + sizeof(zeros[0])); }

  AWQ_DEVICE void copy(const Maps& maps, Corner corner, ptx::Barrier& done, uint64_t policy) {
    ptx::copy_tile(scales, maps.scales, corner.column, corner.group, done, policy);
    ptx::copy_tile(zeros, maps.zeros, corner.column / 4, corner.group, done, policy);
  }

  static AWQ_DEVICE void prefetch(const Maps& maps, Corner corner) {
    ptx::prefetch_tile(maps.scales, corner.column, corner.group);
    ptx::prefetch_tile(maps.zeros, corner.column / 4, corner.group);
  }
};

}  // namespace awq
