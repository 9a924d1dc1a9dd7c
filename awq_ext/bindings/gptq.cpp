// The CUDA side of the op on the GPTQ layout. Its schema is in kernels_py/_ops/matmul.py.
#include "layouts/gptq.h"

#include <algorithm>

#include "bindings/fp8.h"

namespace awq {
namespace {

void gptq_gemm(const Tensor& x, const Tensor& qweight, const Tensor& scales, const Tensor& qzeros,
               int64_t group_size, std::optional<Tensor> sources, const Tensor& out,
               std::optional<Tensor> bias, std::optional<Tensor> residual, int64_t gate,
               int64_t activations) {
  const FusionArguments fusion{std::move(bias), std::move(residual), gate};
  check_packed(qweight, ScalarType::Int, scales, qzeros);
  if (qweight.dim() != 2 || qweight.size(0) == 0 || qweight.size(1) % 8 != 0)
    reject("qweight", "shape [K/8, N] with K > 0 and N a multiple of 8", to_string(qweight.sizes()));
  const int k = checked_size("K", 8 * qweight.size(0), Limit::kDepth);
  const int n = checked_size("N", qweight.size(1), Limit::kWidth);
  if (group_size <= 0) reject("group_size", "a positive number", std::to_string(group_size));
  const int size = int(std::min<int64_t>(group_size, k)), groups = ceil_div(k, size);
  expect_shape("scales", scales, {groups, n});
  expect_shape("qzeros", qzeros, {groups, n / 8});
  check_x(x, qweight, scales);
  if (sources) {
    check_table("sources", *sources, "qweight", qweight);
    expect_shape("sources", *sources, {k});
  } else {
    check_width(x, k);
  }
  check_out(out, x, n, fusion);
  const Activations wanted = checked_activations(activations);
  if (out.numel() == 0) return;

  const DeviceScope scope(x.get_device_index());
  Staging staging(scope);
  const Gptq weights{staging.aligned<uint32_t>(qweight),
                     staging.aligned<uint32_t>(qzeros),
                     staging.aligned(scales),
                     k,
                     n,
                     size};
  multiply_in(wanted, out, x, sources, weights, {size, scales.scalar_type()}, fusion, staging);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(awq_kernels, CUDA, library) { library.impl("gptq_gemm", TORCH_BOX(&gptq_gemm)); }

}  // namespace awq
