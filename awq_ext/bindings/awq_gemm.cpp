// The CUDA side of the ops on the AWQ GEMM layout. Their schemas are in kernels_py/_ops.py.
#include "layouts/awq_gemm.h"

#include <vector>

#include "bindings/arguments.h"
#include "bindings/planner.h"

namespace awq {
namespace {

// Checked weights, and the copies made of any that were strided or unaligned. Experts are stacked along K.
class PackedWeights {
 public:
  PackedWeights(const Tensor& qweight, const Tensor& scales, const Tensor& qzeros, bool allow_experts)
      : qweight_(qweight), scales_(scales), qzeros_(qzeros) {
    expect_same_device("scales", scales, "qweight", qweight);
    expect_same_device("qzeros", qzeros, "qweight", qweight);
    expect_dtype("qweight", qweight, {ScalarType::Int});
    expect_dtype("scales", scales, {ScalarType::Half, ScalarType::BFloat16});
    expect_dtype("qzeros", qzeros, {ScalarType::Int});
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

  AwqGemm layout(const DeviceScope& scope) {
    for (Tensor* tensor : {&qweight_, &scales_, &qzeros_}) *tensor = scope.contiguous_and_aligned(*tensor);
    return {static_cast<const uint32_t*>(qweight_.data_ptr()),
            static_cast<const uint32_t*>(qzeros_.data_ptr()),
            scales_.data_ptr(),
            k_,
            n_,
            group_size_};
  }

 private:
  Tensor qweight_, scales_, qzeros_;
  int k_, n_, group_size_;
};

// `x` itself if its rows are whole, aligned 16-byte vectors, and otherwise a copy padded to be so.
Tensor with_aligned_rows(const Tensor& x, const DeviceScope& scope) {
  const int64_t k = x.size(1), padded_k = round_up<int64_t>(k, 8);
  const bool rows_aligned = is_aligned(x.data_ptr()) && x.stride(0) % 8 == 0 && x.stride(0) >= k;
  if (k == padded_k && rows_aligned && x.stride(1) == 1) return x;
  Tensor padded = scope.empty({x.size(0), padded_k}, x.scalar_type());
  if (k < padded_k) torch::stable::zero_(padded);
  Tensor rows = torch::stable::narrow(padded, 1, 0, k);
  return torch::stable::copy_(rows, x);
}

Tensor awq_gemm(const Tensor& x, const Tensor& qweight, const Tensor& scales, const Tensor& qzeros) {
  PackedWeights weights(qweight, scales, qzeros, false);
  expect_same_device("x", x, "qweight", qweight);
  expect_dtype("x", x, {ScalarType::Half, ScalarType::BFloat16});
  const ScalarType dtype = x.scalar_type(), scale_dtype = scales.scalar_type();
  if (dtype == ScalarType::Half && scale_dtype != dtype)
    reject("scales", "float16 when x is float16", name_of(scale_dtype));
  if (x.dim() != 2 || x.size(1) != weights.k())
    reject("x", "shape [M, " + std::to_string(weights.k()) + "]", to_string(x.sizes()));
  const int m = checked_extent("M", x.size(0));

  const DeviceScope scope(x.get_device_index());
  Tensor y = scope.empty({m, weights.n()}, dtype);
  if (m == 0 || weights.n() == 0) return y;

  const AwqGemm layout = weights.layout(scope);
  const Problem problem{
      m, layout.k, layout.n, layout.group_size, engine_dtype(dtype), engine_dtype(scale_dtype)};
  const Plan plan = plan_for(problem, scope.device());
  const Tensor rows = with_aligned_rows(x, scope);
  Buffers buffers{rows.data_ptr(), rows.stride(0), y.data_ptr(), nullptr};
  std::optional<Tensor> workspace;
  if (const int64_t floats = plan.workspace_floats(problem)) {
    workspace = scope.empty({floats}, ScalarType::Float);
    buffers.workspace = static_cast<float*>(workspace->data_ptr());
  }
  launch_matmul<AwqGemm>({problem, plan, layout, buffers}, scope.device(), scope.stream());
  return y;
}

Tensor awq_dequantize(const Tensor& qweight, const Tensor& scales, const Tensor& qzeros) {
  PackedWeights weights(qweight, scales, qzeros, true);
  std::vector<int64_t> sizes = qweight.sizes().vec();
  sizes.back() = weights.n();
  const DeviceScope scope(qweight.get_device_index());
  Tensor dense = scope.empty(sizes, scales.scalar_type());
  if (dense.numel() > 0)
    launch_dequantize(weights.layout(scope), engine_dtype(scales.scalar_type()), dense.data_ptr(),
                      scope.stream());
  return dense;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(awq_kernels, CUDA, library) {
  library.impl("awq_gemm", TORCH_BOX(&awq_gemm));
  library.impl("awq_dequantize", TORCH_BOX(&awq_dequantize));
}

}  // namespace awq
