// The `activations` argument of the ops whose layouts can multiply by FP8 x.
#pragma once

#include "bindings/operands.h"

namespace awq {

enum class Activations { k16Bits, kFp8WhereFaster, kFp8 };  // the ops number them so

inline Activations checked_activations(int64_t number) {
  if (number < 0 || number > int(Activations::kFp8))
    reject("activations", "0, 1 or 2", std::to_string(number));
  return Activations(number);
}

inline bool takes_fp8(Activations activations, const Problem& problem, const Device& device) {
  if (activations == Activations::k16Bits) return false;
  if (!device.has_wgmma)
    throw std::invalid_argument("FP8 activations need a Hopper GPU and code compiled for 9.0a");
  return activations == Activations::kFp8 || is_faster_in_fp8(problem, device);
}

// As `multiply`, of x[:, sources] if there are any.
template <class Layout>
void multiply_in(Activations activations, const Tensor& y, const Tensor& x,
                 const std::optional<Tensor>& sources, const Layout& weights,
                 const Quantization& quantization, const FusionArguments& fusion, Staging& staging) {
  const DeviceScope& scope = staging.scope();
  Problem problem = problem_of(y, weights, quantization);
  if (!takes_fp8(activations, problem, scope.device()))
    return multiply(y, sources ? gathered(x, *sources, scope) : x, weights, quantization, fusion, staging);
  problem.has_fp8_x = true;
  const Plan plan = plan_for(problem, scope.device());
  const int width = checked_size("K", x.size(1), Limit::kDepth), pitch = round_up(problem.k, kStageDepth);
  const Tensor rows = with_aligned_rows(x, scope);
  uint8_t* codes = staging.scratch<uint8_t>(int64_t{problem.m} * pitch);
  float* scales = staging.scratch<float>(problem.m);
  Buffers buffers = buffers_for(y, true, problem, plan, fusion, staging);
  buffers.x = codes, buffers.x_stride = pitch / 2;
  const int* order = sources ? static_cast<const int*>(sources->data_ptr()) : nullptr;
  launch_quantize_tokens({{rows.data_ptr(), rows.stride(0), order, codes, problem.m, width, problem.k},
                          scales,
                          problem.dtype,
                          Layout::kTraits.packing.picks_bytes},
                         scope.device(), scope.stream());
  launch_matmul<Fp8Activations<Layout>>({problem, plan, {weights, scales}, buffers}, scope.device(),
                                        scope.stream());
  staging.deliver();
}

}  // namespace awq
