// The CUDA side of kernels_py/_ops/sample.py.
#include "ops/sample.h"

#include "bindings/arguments.h"
#include "bindings/staging.h"

namespace awq {
namespace {

void sample(const Tensor& logits, const Tensor& settings, const Tensor& seeds, const Tensor& stops,
            const Tensor& tokens, const Tensor& statuses) {
  expect_on_device_of("logits", logits,
                      {{"settings", settings},
                       {"seeds", seeds},
                       {"stops", stops},
                       {"tokens", tokens},
                       {"statuses", statuses}});
  expect_any_float("logits", logits);
  if (logits.dim() != 2 || logits.size(1) == 0)
    reject("logits", "shape [B, V] with V above 0", to_string(logits.sizes()));
  const int rows = checked_size("B", logits.size(0), Limit::kWidth);
  const int vocabulary = checked_size("V", logits.size(1), Limit::kWidth);
  expect_tensor("settings", settings, ScalarType::Float, {4});
  expect_tensor("seeds", seeds, ScalarType::Long, {rows});
  expect_tensor("stops", stops, ScalarType::Long, {stops.numel()});
  expect_tensor("tokens", tokens, ScalarType::Long, {rows});
  expect_tensor("statuses", statuses, ScalarType::Long, {rows});
  const int stop_count = checked_size("stops", stops.numel(), Limit::kWidth);
  expect_writable({{"tokens", tokens}, {"statuses", statuses}});
  if (rows == 0) return;

  const DeviceScope scope(logits.get_device_index());
  Staging staging(scope);
  int64_t* const outputs[] = {staging.contiguous_output<int64_t>(tokens),
                              staging.contiguous_output<int64_t>(statuses)};
  const Tensor matrix = staging.input(logits, has_dense_rows(logits));
  launch_sample({matrix.data_ptr(), stride_of(matrix, 0), rows, vocabulary,
                 staging.contiguous<float>(settings), staging.contiguous<int64_t>(seeds),
                 staging.contiguous<int64_t>(stops), stop_count, outputs[0], outputs[1]},
                engine_dtype(logits.scalar_type()), scope.device(), scope.stream());
  staging.deliver();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(awq_kernels, CUDA, library) { library.impl("sample", TORCH_BOX(&sample)); }

}  // namespace awq
