#pragma once

#include "core/numeric.cuh"
#include "matmul/schedule.cuh"

namespace awq {

// Writes eight finished columns to y or, if the plan has a workspace, to this split's plane of it.
// `token` and `column` count from the tile's corner.
template <class T>
AWQ_DEVICE void store_octet(const Problem& p, const Buffers& buffers, Placement tile, int token, int column,
                            const Octet& octet) {
  if (token >= tile.tokens || tile.column + column >= p.n) return;
  const int64_t at = int64_t{tile.token + token} * p.n + tile.column + column;
  if (buffers.workspace) {
    *reinterpret_cast<Octet*>(buffers.workspace + int64_t{p.m} * p.n * blockIdx.y + at) = octet;
  } else {
    *reinterpret_cast<uint4*>(static_cast<T*>(buffers.y) + at) = octet.round<T>();
  }
}

}  // namespace awq
