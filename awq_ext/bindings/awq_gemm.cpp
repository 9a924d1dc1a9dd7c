// The CUDA side of the ops on the AWQ GEMM layout. Their schemas are in kernels_py/_ops/.
#include "layouts/awq_gemm.h"

#include <vector>

#include "bindings/fp8.h"
#include "bindings/slots.h"

namespace awq {
namespace {

// Checked weights.
class PackedWeights {
 public:
  PackedWeights(const Tensor& qweight, const Tensor& scales, const Tensor& qzeros, bool allow_experts)
      : qweight_(qweight), scales_(scales), qzeros_(qzeros) {
    check_packed(qweight, ScalarType::Int, scales, qzeros);
    const Sizes sizes = qweight.sizes();
    const size_t rank = sizes.size();
    if (!(rank == 2 || (rank == 3 && allow_experts)) || sizes[rank - 2] == 0) {
      reject("qweight",
             allow_experts ? "shape [K, N/8] or [E, K, N/8] with K > 0" : "shape [K, N/8] with K > 0",
             to_string(sizes));
    }
    const int64_t k = sizes[rank - 2], words = sizes[rank - 1];
    const int64_t groups = size_t(scales.dim()) == rank ? scales.size(rank - 2) : 0;
    if (groups == 0 || k % groups != 0) {
      reject("scales", "a row for each of some number of groups that divides K = " + std::to_string(k),
             "shape " + to_string(scales.sizes()));
    }
    const int64_t experts = rank == 3 ? sizes[0] : 1;
    const int64_t scale_sizes[] = {experts, groups, 8 * words}, zero_sizes[] = {experts, groups, words};
    expect_shape("scales", scales, {scale_sizes + 3 - rank, rank});
    expect_shape("qzeros", qzeros, {zero_sizes + 3 - rank, rank});
    k_ = checked_size("K", k, Limit::kDepth);
    n_ = checked_size("N", 8 * words, Limit::kWidth);
    experts_ = checked_size("E * K", experts * k, Limit::kRows) / k_;
    group_size_ = int(k / groups);
  }

  int experts() const { return experts_; }
  int k() const { return k_; }
  int n() const { return n_; }
  int group_size() const { return group_size_; }

  // Of the first expert.
  AwqGemm layout(Staging& staging) const {
    return {staging.aligned<uint32_t>(qweight_),
            staging.aligned<uint32_t>(qzeros_),
            staging.aligned(scales_),
            k_,
            n_,
            group_size_};
  }

 private:
  const Tensor &qweight_, &scales_, &qzeros_;
  int experts_, k_, n_, group_size_;
};

Tensor awq_gemm(const Tensor& x, const Tensor& qweight, const Tensor& scales, const Tensor& qzeros,
                std::optional<Tensor> bias, std::optional<Tensor> residual, int64_t gate,
                int64_t activations) {
  const FusionArguments fusion{std::move(bias), std::move(residual), gate};
  const PackedWeights weights(qweight, scales, qzeros, false);
  check_x(x, qweight, scales);
  check_width(x, weights.k());
  const int64_t width = fusion.check(x, weights.n());
  const Activations wanted = checked_activations(activations);

  const DeviceScope scope(x.get_device_index());
  Tensor y = scope.empty({x.size(0), width}, x.scalar_type());
  if (y.numel() == 0) return y;
  Staging staging(scope);
  const AwqGemm layout = weights.layout(staging);
  multiply_in(wanted, y, x, {}, layout, {layout.group_size, scales.scalar_type()}, fusion, staging);
  return y;
}

Tensor awq_dequantize(const Tensor& qweight, const Tensor& scales, const Tensor& qzeros) {
  const PackedWeights weights(qweight, scales, qzeros, true);
  std::vector<int64_t> sizes = qweight.sizes().vec();
  sizes.back() = weights.n();
  const DeviceScope scope(qweight.get_device_index());
  Tensor dense = scope.empty(sizes, scales.scalar_type());
  if (dense.numel() == 0) return dense;
  Staging staging(scope);
  const DType dtype = engine_dtype(scales.scalar_type());
  dequantize(weights.layout(staging).stacked(weights.experts()), dtype,
             {dense.data_ptr(), dtype, 0, weights.n()}, scope.device(), scope.stream());
  return dense;
}

Tensor awq_grouped_gemm(const Tensor& x, const Tensor& qweight, const Tensor& scales, const Tensor& qzeros,
                        const Tensor& slot_weights, const Tensor& sorted_slots, const Tensor& block_experts,
                        const Tensor& count, bool mul_weights, int64_t gate) {
  const SlotArguments slots{x, slot_weights, sorted_slots, block_experts, count, mul_weights, gate};
  slots.expect_on_device_of(qweight);
  if (qweight.dim() != 3 || qweight.size(0) == 0 || qweight.size(1) == 0)
    reject("qweight", "shape [E, K, N/8] with E > 0 and K > 0", to_string(qweight.sizes()));
  const PackedWeights weights(qweight, scales, qzeros, true);
  check_x(x, qweight, scales);
  slots.check(weights.k(), weights.n());
  return slots.multiply_by(weights.experts(), weights.n(), {weights.group_size(), scales.scalar_type()},
                           [&](Staging& staging) { return weights.layout(staging); });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(awq_kernels, CUDA, library) {
  library.impl("awq_gemm", TORCH_BOX(&awq_gemm));
  library.impl("awq_grouped_gemm", TORCH_BOX(&awq_grouped_gemm));
  library.impl("awq_dequantize", TORCH_BOX(&awq_dequantize));
}

}  // namespace awq
