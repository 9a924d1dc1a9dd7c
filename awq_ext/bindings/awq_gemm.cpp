// The CUDA side of the ops on the AWQ GEMM layout. Their schemas are in kernels_py/_ops/.
#include "layouts/awq_gemm.h"

#include <vector>

#include "bindings/operands.h"

namespace awq {
namespace {

// Checked weights. Experts are stacked along K.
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
    k_ = checked_extent(rank == 3 ? "E * K" : "K", experts * k);
    n_ = checked_extent("N", 8 * words);
    group_size_ = int(k / groups);
  }

  int k() const { return k_; }
  int n() const { return n_; }

  AwqGemm layout(Pointers& pointers) const {
    return {pointers.to<uint32_t>(qweight_),
            pointers.to<uint32_t>(qzeros_),
            pointers.to(scales_),
            k_,
            n_,
            group_size_};
  }

 private:
  const Tensor &qweight_, &scales_, &qzeros_;
  int k_, n_, group_size_;
};

Tensor awq_gemm(const Tensor& x, const Tensor& qweight, const Tensor& scales, const Tensor& qzeros) {
  const PackedWeights weights(qweight, scales, qzeros, false);
  check_x(x, qweight, scales);
  check_width(x, weights.k());

  const DeviceScope scope(x.get_device_index());
  Tensor y = scope.empty({x.size(0), weights.n()}, x.scalar_type());
  if (y.numel() == 0) return y;
  Pointers pointers(scope);
  const AwqGemm layout = weights.layout(pointers);
  multiply(y, x, layout, {layout.group_size, scales.scalar_type()}, scope);
  return y;
}

Tensor awq_dequantize(const Tensor& qweight, const Tensor& scales, const Tensor& qzeros) {
  const PackedWeights weights(qweight, scales, qzeros, true);
  std::vector<int64_t> sizes = qweight.sizes().vec();
  sizes.back() = weights.n();
  const DeviceScope scope(qweight.get_device_index());
  Tensor dense = scope.empty(sizes, scales.scalar_type());
  if (dense.numel() == 0) return dense;
  Pointers pointers(scope);
  launch_dequantize(weights.layout(pointers), engine_dtype(scales.scalar_type()), dense.data_ptr(),
                    scope.stream());
  return dense;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(awq_kernels, CUDA, library) {
  library.impl("awq_gemm", TORCH_BOX(&awq_gemm));
  library.impl("awq_dequantize", TORCH_BOX(&awq_dequantize));
}

}  // namespace awq
