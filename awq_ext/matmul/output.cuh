#pragma once

#include "core/numeric.cuh"
#include "matmul/schedule.cuh"

namespace awq {

// A workspace keeps each partial's first halves of octets apart from the second halves, so that neighbouring
// lanes fill whole sectors.
AWQ_DEVICE void store_in_partial(const Problem& p, float* workspace, int partial, int row, int column,
                                 const Octet& octet) {
  const int64_t octets = int64_t{p.m} * (p.n / 8);
  float4* to =
      reinterpret_cast<float4*>(workspace) + 2 * partial * octets + int64_t{row} * (p.n / 8) + column / 8;
  const float* value = octet.value;
  to[0] = {value[0], value[1], value[2], value[3]};
  to[octets] = {value[4], value[5], value[6], value[7]};
}

AWQ_DEVICE void store_in_y(const Problem& p, void* y, int row, int column, uint4 octet) {
  *reinterpret_cast<uint4*>(static_cast<uint16_t*>(y) + int64_t{row} * p.n + column) = octet;
}

// For a block outside any cluster.
template <class T>
AWQ_DEVICE void store_octet(const Problem& p, const Buffers& buffers, int row, int column,
                            const Octet& octet) {
  if (buffers.workspace) {
    store_in_partial(p, buffers.workspace, blockIdx.y, row, column, octet);
  } else {
    store_in_y(p, buffers.y, row, column, octet.round<T>());
  }
}

// The row of y that a tile's token goes to, or a negative number if none.
template <class C>
AWQ_DEVICE int y_row(const Route& route, Placement tile, int token) {
  if (token >= tile.tokens) return -1;
  return C::kRouted ? route.y_row[token] : tile.token + token;
}

// What a token's accumulators are multiplied by.
template <class C>
AWQ_DEVICE float token_weight(const Matmul<typename C::Layout>& matmul, const Route& route, int token) {
  if constexpr (C::kRouted) {
    if (matmul.weights.routing.weights) return __uint_as_float(route.weight_bits[token]);
  }
  return 1;
}

}  // namespace awq
