// The CUDA side of kernels_py/_ops/routing.py.
#include "ops/routing.h"

#include "bindings/arguments.h"
#include "bindings/staging.h"
#include "matmul/experts.h"

namespace awq {
namespace {

void topk_softmax(const Tensor& logits, const Tensor& weights, const Tensor& ids, const Tensor& indices) {
  const std::initializer_list<Named> outputs = {
      {"topk_weights", weights}, {"topk_ids", ids}, {"token_expert_indices", indices}};
  expect_on_device_of("gating_output", logits, outputs);
  expect_dtype("gating_output", logits, {ScalarType::Float});
  if (logits.dim() != 2) reject("gating_output", "shape [T, E]", to_string(logits.sizes()));
  const int64_t tokens = logits.size(0), experts = logits.size(1);
  expect_dtype("topk_weights", weights, {ScalarType::Float});
  if (weights.dim() != 2 || weights.size(0) != tokens || weights.size(1) > experts) {
    reject("topk_weights",
           "shape [" + std::to_string(tokens) + ", k] with k at most " + std::to_string(experts),
           to_string(weights.sizes()));
  }
  expect_tensor("topk_ids", ids, ScalarType::Int, weights.sizes());
  expect_tensor("token_expert_indices", indices, ScalarType::Int, weights.sizes());
  checked_size("T * k", weights.numel(), Limit::kWidth);
  checked_size("k * E", weights.size(1) * experts, Limit::kWidth);
  expect_writable(outputs);
  if (weights.numel() == 0) return;

  const DeviceScope scope(logits.get_device_index());
  Staging staging(scope);
  launch_topk_softmax({staging.contiguous_output<float>(weights), staging.contiguous_output<int>(ids),
                       staging.contiguous_output<int>(indices), staging.contiguous<float>(logits),
                       int(tokens), int(experts), int(weights.size(1))},
                      scope.device(), scope.stream());
  staging.deliver();
}

void moe_align(const Tensor& ids, int64_t experts, int64_t block_size, const Tensor& sorted_slots,
               const Tensor& block_experts, const Tensor& count, bool writes_padding) {
  const std::initializer_list<Named> outputs = {
      {"sorted_token_ids", sorted_slots}, {"expert_ids", block_experts}, {"num_tokens_post_pad", count}};
  expect_on_device_of("topk_ids", ids, outputs);
  expect_dtype("topk_ids", ids, {ScalarType::Int, ScalarType::Long});
  if (experts < 1 || experts > kMaxAlignedExperts)
    reject("num_experts", "1 to " + std::to_string(kMaxAlignedExperts), std::to_string(experts));
  if (block_size < 1) reject("block_size", "1 or more", std::to_string(block_size));
  const int slots = checked_size("T * k", ids.numel(), Limit::kWidth);
  const int64_t blocks =
      most_expert_blocks(slots, experts, checked_size("block_size", block_size, Limit::kWidth));
  expect_indices("sorted_token_ids", sorted_slots,
                 checked_size("padded slots", block_size * blocks, Limit::kRows));
  expect_indices("expert_ids", block_experts, blocks);
  expect_tensor("num_tokens_post_pad", count, ScalarType::Int, {1});
  expect_writable(outputs);

  const DeviceScope scope(ids.get_device_index());
  Staging staging(scope);
  launch_align_slots(
      {staging.contiguous_output<int>(sorted_slots), staging.contiguous_output<int>(block_experts),
       staging.contiguous_output<int>(count), staging.contiguous(ids), ids.scalar_type() == ScalarType::Long,
       slots, int(experts), int(block_size), writes_padding},
      scope.device(), scope.stream());
  staging.deliver();
}

Tensor sum_slots(const Tensor& slots, const Tensor& shares, bool normalizes, std::optional<Tensor> residual) {
  expect_on_device_of("slots", slots, {{"shares", shares}});
  expect_dtype("slots", slots, {ScalarType::Half, ScalarType::BFloat16});
  if (slots.dim() != 3) reject("slots", "shape [T, k, N]", to_string(slots.sizes()));
  const int tokens = checked_size("T", slots.size(0), Limit::kWidth),
            top = checked_size("k", slots.size(1), Limit::kWidth),
            width = checked_size("N", slots.size(2), Limit::kWidth);
  expect_tensor("shares", shares, ScalarType::Float, {tokens, top});
  if (residual) {
    expect_same_device("residual", *residual, "slots", slots);
    expect_tensor("residual", *residual, slots.scalar_type(), {tokens, width});
  }

  const DeviceScope scope(slots.get_device_index());
  Tensor out = scope.empty({tokens, width}, slots.scalar_type());
  if (out.numel() == 0) return out;
  Staging staging(scope);
  launch_sum_slots({out.data_ptr(), staging.contiguous(slots), staging.contiguous<float>(shares),
                    residual ? staging.contiguous(*residual) : nullptr, tokens, top, width, normalizes},
                   engine_dtype(slots.scalar_type()), scope.device(), scope.stream());
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(awq_kernels, CUDA, library) {
  library.impl("topk_softmax", TORCH_BOX(&topk_softmax));
  library.impl("moe_align", TORCH_BOX(&moe_align));
  library.impl("sum_slots", TORCH_BOX(&sum_slots));
}

}  // namespace awq
