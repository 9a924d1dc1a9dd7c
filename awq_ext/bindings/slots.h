// The arguments that every layout's grouped GEMM takes besides its weights.
#pragma once

#include <algorithm>

#include "bindings/operands.h"

namespace awq {

struct SlotArguments {
  const Tensor &x, &weights, &sorted, &block_experts, &count;
  bool multiplies_by_weights;
  int64_t gate;

  void expect_on_device_of(const Tensor& qweight) const {
    awq::expect_on_device_of("qweight", qweight,
                             {{"x", x},
                              {"topk_weights", weights},
                              {"sorted_token_ids", sorted},
                              {"expert_ids", block_experts},
                              {"num_tokens_post_padded", count}});
  }

  void check(int64_t k, int64_t n) const {
    expect_dtype("topk_weights", weights, {ScalarType::Float});
    if (weights.dim() != 2) reject("topk_weights", "shape [T, k]", to_string(weights.sizes()));
    const int64_t shared[] = {weights.size(0), 1, k}, by_slot[] = {weights.size(0), weights.size(1), k};
    if (!x.sizes().equals(shared) && !x.sizes().equals(by_slot))
      reject("x", "shape " + to_string(shared) + " or " + to_string(by_slot), to_string(x.sizes()));
    expect_indices("sorted_token_ids", sorted);
    expect_indices("expert_ids", block_experts);
    expect_tensor("num_tokens_post_padded", count, ScalarType::Int, {1});
    checked_size("T * k", weights.numel(), Limit::kWidth);
    fusion().check(x, n);
    if (gate && multiplies_by_weights) reject("mul_weights", "False, with a gate", "True");
  }

  FusionArguments fusion() const { return {{}, {}, gate}; }

  // Once checked. `first_expert(staging)` gives a layout.
  template <class FirstExpert>
  Tensor multiply_by(int experts, int n, const Quantization& quantization, FirstExpert first_expert) const {
    const int64_t top = weights.size(1), places = kExpertBlock * most_expert_blocks(weights.numel(), experts);
    const DeviceScope scope(x.get_device_index());
    Tensor y = scope.empty({x.size(0), top, gate ? n / 2 : n}, x.scalar_type());
    if (y.numel() == 0) return y;
    Staging staging(scope);
    const Routing routing{
        staging.contiguous<int>(sorted),
        staging.contiguous<int>(block_experts),
        staging.contiguous<int>(count),
        multiplies_by_weights ? staging.contiguous<float>(weights) : nullptr,
        int(std::min<int64_t>({places, sorted.size(0), kExpertBlock * block_experts.size(0)})),
        int(top / x.size(1))};
    const Experts<decltype(first_expert(staging))> stack{first_expert(staging), routing};
    multiply(torch::stable::flatten(y, 0, 1), torch::stable::flatten(x, 0, 1), stack, quantization, fusion(),
             staging, experts);
    return y;
  }
};

}  // namespace awq
