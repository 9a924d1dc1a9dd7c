#pragma once

#include "core/numeric.cuh"
#include "matmul/schedule.cuh"

namespace awq {

// Writes eight finished columns to y or, if the plan has a workspace, to this split's plane of it.
template <class T>
AWQ_DEVICE void store_octet(const Problem& p, const Buffers& buffers, int row, int column,
                            const Octet& octet) {
  const int64_t at = int64_t{row} * p.n + column;
  if (buffers.workspace) {
    *reinterpret_cast<Octet*>(buffers.workspace + int64_t{p.m} * p.n * blockIdx.y + at) = octet;
  } else {
    *reinterpret_cast<uint4*>(static_cast<T*>(buffers.y) + at) = octet.round<T>();
  }
}

// `token` and `column` count from the tile's corner.
template <class C>
AWQ_DEVICE void store_in_tile(const Matmul<typename C::Layout>& matmul, const Route& route, Placement tile,
                              int token, int column, Octet octet) {
  if (token >= tile.tokens || tile.column + column >= matmul.problem.n) return;
  int row = tile.token + token;
  if constexpr (C::kRouted) {
    row = route.y_row[token];
    if (row < 0) return;
    const float weight = matmul.weights.routing.weights ? __uint_as_float(route.weight_bits[token]) : 1;
#pragma unroll
    for (float& value : octet.value) value *= weight;
  }
  store_octet<typename C::Value>(matmul.problem, matmul.buffers, row, tile.column + column, octet);
}

}  // namespace awq
