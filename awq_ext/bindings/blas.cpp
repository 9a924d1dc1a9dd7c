#include "bindings/blas.h"

#include <algorithm>

namespace awq {
namespace {

// With an fp32 result, no setting of torch's lets the BLAS add its splits in 16 bits.
void multiply_into_floats(const Tensor& sums, const Tensor& x, const Tensor& dense) {
  using torch::stable::detail::from;
  StableIValue stack[] = {from(x), from(dense), from(ScalarType::Float), from(sums)};
  if (torch_call_dispatcher("aten::mm", "dtype_out", stack, TORCH_ABI_VERSION) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error(
        "torch.mm failed on the dequantized weights. Possible causes: "
        "torch.backends.cuda.matmul.allow_fp16_accumulation is set; the preferred BLAS has no fp32 results; "
        "no call came before a graph capture; memory ran out. "
        "kernels_py.force_main_loop(\"simt\") does without it");
  }
  torch::stable::detail::to<Tensor>(stack[0]);  // releases the result
}

}  // namespace

void multiply_by_blas(const Problem& p, const Plan& plan, const Buffers& buffers, const DeviceScope& scope,
                      const std::function<void(const DenseColumns&)>& dequantize) {
  const ScalarType dtype = p.dtype == DType::kFloat16 ? ScalarType::Half : ScalarType::BFloat16;
  const int most_rows = plan.tile_tokens, most_columns = plan.dense_columns(p);
  const Tensor dense = scope.empty({p.k, most_columns}, dtype);
  const Tensor sums = scope.empty({most_rows, most_columns}, ScalarType::Float);
  // Bare memory, so that autograd records nothing when x requires a gradient.
  const torch::stable::Device device(torch::headeronly::DeviceType::CUDA, scope.device().index);
  const auto matrix = [&](const void* data, Sizes sizes, int64_t stride, ScalarType type) {
    return torch::stable::from_blob(const_cast<void*>(data), sizes, {stride, 1}, device, type);
  };
  for (int left = 0; left < p.n; left += most_columns) {
    const int columns = std::min(most_columns, p.n - left);
    dequantize({dense.data_ptr(), p.dtype, left, columns});
    const Tensor weights = matrix(dense.data_ptr(), {p.k, columns}, columns, dtype);
    for (int64_t top = 0; top < p.m; top += most_rows) {
      const int64_t rows = std::min<int64_t>(most_rows, p.m - top);
      const auto* x = static_cast<const uint16_t*>(buffers.x) + top * buffers.x_stride;
      const Tensor part = matrix(sums.data_ptr(), {rows, columns}, columns, ScalarType::Float);
      multiply_into_floats(part, matrix(x, {rows, p.k}, buffers.x_stride, dtype), weights);
      Tensor y = matrix(static_cast<uint16_t*>(buffers.y) + top * p.n + left, {rows, columns}, p.n, dtype);
      torch::stable::copy_(y, part);
    }
  }
}

}  // namespace awq
