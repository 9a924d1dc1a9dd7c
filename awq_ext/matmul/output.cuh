// Where every main loop's accumulators go, an octet at a time: through the fusion into y, or into a
// workspace.
#pragma once

#include "core/numeric.cuh"
#include "matmul/schedule.cuh"
#include "ptx/async_copy.cuh"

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

// An octet's bias and residual, or zeros. They are loaded apart from their use, so that the wait can be
// hidden.
AWQ_DEVICE uint4 load_bias(const Fusion& fusion, int column) {
  return fusion.bias ? ptx::load_past_l1(static_cast<const uint4*>(fusion.bias) + column / 8) : uint4{};
}

AWQ_DEVICE uint4 load_residual(const Problem& p, const Fusion& fusion, int row, int column) {
  const auto* octets = static_cast<const uint4*>(fusion.residual);
  return octets ? ptx::load_past_l1(octets + int64_t{row} * (p.n / 8) + column / 8) : uint4{};
}

// SiLU and GELU's tanh form are both x * sigmoid(x * (a + b * x * x)).
AWQ_DEVICE float activate(Gate gate, float x) {
  const float slope = gate == Gate::kSilu ? 1 : fmaf(0.0713548163f * x, x, 1.5957691216f);
  return __fdividef(x, 1 + __expf(-x * slope));
}

template <class T>
AWQ_DEVICE void store_fused(const Problem& p, const Buffers& buffers, int row, int column, Octet octet,
                            uint4 bias, uint4 residual) {
  const Gate gate = buffers.fusion.gate;
  octet += Octet::widen<T>(bias);
  if (gate == Gate::kNone) {
    octet += Octet::widen<T>(residual);
    return store_in_y(p, buffers.y, row, column, octet.round<T>());
  }
  const auto gated = [&](int i) { return activate(gate, octet.value[2 * i]) * octet.value[2 * i + 1]; };
  static_cast<uint2*>(buffers.y)[int64_t{row} * (p.n / 8) + column / 8] = {
      Pair<T>::round(gated(0), gated(1)), Pair<T>::round(gated(2), gated(3))};
}

// For a block outside any cluster.
template <class T>
AWQ_DEVICE void store_octet(const Problem& p, const Buffers& buffers, int row, int column,
                            const Octet& octet) {
  if (buffers.workspace) {
    store_in_partial(p, buffers.workspace, blockIdx.y, row, column, octet);
  } else {
    store_fused<T>(p, buffers, row, column, octet, load_bias(buffers.fusion, column),
                   load_residual(p, buffers.fusion, row, column));
  }
}

// The row of y that a tile's token goes to, or a negative number if none.
template <class C>
AWQ_DEVICE int y_row(const typename C::Route& route, Placement tile, int token) {
  if (token >= tile.tokens) return -1;
  return C::kRouted ? route.y_row[token] : tile.token + token;
}

// What a token's accumulators are multiplied by.
template <class C>
AWQ_DEVICE float token_weight(const Matmul<typename C::Layout>& matmul, const typename C::Route& route,
                              int token) {
  if constexpr (C::kRouted) {
    if (matmul.weights.routing.weights) return __uint_as_float(route.weight_bits[token]);
  }
  return 1;
}

}  // namespace awq
