// The CUDA side of the op on the AWQ GEMV layout. Its schema is in kernels_py/_ops/.
#include "layouts/awq_gemv.h"

#include "bindings/operands.h"

namespace awq {
namespace {

Tensor awq_gemv(const Tensor& x, const Tensor& qweight, const Tensor& scales, const Tensor& qzeros,
                int64_t group_size) {
  check_packed(qweight, ScalarType::Int, scales, qzeros);
  if (qweight.dim() != 2 || qweight.size(1) == 0)
    reject("qweight", "shape [N, K/8] with K > 0", to_string(qweight.sizes()));
  const int k = checked_size("K", 8 * qweight.size(1), Limit::kDepth);
  const int n = checked_size("N", qweight.size(0), Limit::kWidth);
  check_divisor(group_size, k);
  const int size = int(group_size), padded = padded_groups(k, size);
  expect_shape("scales", scales, {n, padded});
  expect_shape("qzeros", qzeros, {n, padded / 8});
  check_x(x, qweight, scales);
  check_width(x, k);

  const DeviceScope scope(x.get_device_index());
  Tensor y = scope.empty({x.size(0), n}, x.scalar_type());
  if (y.numel() == 0) return y;
  Staging staging(scope);
  const AwqGemv weights{staging.aligned<uint32_t>(qweight),
                        staging.aligned<uint32_t>(qzeros),
                        staging.aligned(scales),
                        k,
                        n,
                        size,
                        k / size,
                        padded};
  multiply(y, x, weights, {size, scales.scalar_type()}, staging);
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(awq_kernels, CUDA, library) { library.impl("awq_gemv", TORCH_BOX(&awq_gemv)); }

}  // namespace awq
