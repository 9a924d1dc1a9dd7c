// The CUDA side of kernels_py/_ops/dense_gemv.py.
#include "ops/dense_gemv.h"

#include "bindings/arguments.h"
#include "bindings/staging.h"

namespace awq {
namespace {

Tensor dense_gemv(const Tensor& x, const Tensor& weight, bool is_wide) {
  expect_on_device_of("weight", weight, {{"x", x}});
  expect_dtype("weight", weight, {ScalarType::Half, ScalarType::BFloat16});
  if (weight.dim() != 2) reject("weight", "shape [N, K]", to_string(weight.sizes()));
  const int n = checked_size("N", weight.size(0), Limit::kWidth),
            k = checked_size("K", weight.size(1), Limit::kDepth);
  expect_tensor("x", x, weight.scalar_type(), {k});

  const DeviceScope scope(x.get_device_index());
  Tensor y = scope.empty({n}, is_wide ? ScalarType::Float : x.scalar_type());
  if (n == 0) return y;
  Staging staging(scope);
  launch_dense_gemv({y.data_ptr(), staging.aligned(x), staging.aligned(weight), k, n, is_wide},
                    engine_dtype(x.scalar_type()), scope.device(), scope.stream());
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(awq_kernels, CUDA, library) { library.impl("dense_gemv", TORCH_BOX(&dense_gemv)); }

}  // namespace awq
