// The CUDA side of kernels_py/_ops/copy_kv.py.
#include "attention/copy_kv.h"

#include "bindings/arguments.h"
#include "bindings/staging.h"

namespace awq {
namespace {

CacheView view_of(const Tensor& tensor) {
  return {tensor.data_ptr(), stride_of(tensor, 0), stride_of(tensor, 1), stride_of(tensor, 2)};
}

void copy_kv(const Tensor& keys, const Tensor& values, const Tensor& keys_out, const Tensor& values_out) {
  const std::initializer_list<Named> others = {
      {"values", values}, {"keys_out", keys_out}, {"values_out", values_out}};
  expect_on_device_of("keys", keys, others);
  if (keys.dim() != 4) reject("keys", "shape [B, Hkv, T, D]", to_string(keys.sizes()));
  for (const Named& each : others) expect_shape(each.name, each.tensor, keys.sizes());
  expect_dtype("keys", keys, {ScalarType::Half, ScalarType::BFloat16, ScalarType::Float, ScalarType::Byte});
  expect_dtype("values", values, {keys.scalar_type()});
  if (keys.scalar_type() == ScalarType::Byte) {
    expect_any_float("keys_out", keys_out);
  } else {
    expect_dtype("keys_out", keys_out, {keys.scalar_type(), ScalarType::Byte});
  }
  expect_dtype("values_out", values_out, {keys_out.scalar_type()});
  checked_size("B * Hkv", keys.size(0) * keys.size(1), Limit::kWidth);
  checked_size("T", keys.size(2), Limit::kWidth);
  checked_size("D", keys.size(3), Limit::kWidth);
  expect_writable({{"keys_out", keys_out}, {"values_out", values_out}});
  if (keys.numel() == 0) return;

  const DeviceScope scope(keys.get_device_index());
  Staging staging(scope);
  const auto output = [&](const Tensor& t) { return view_of(staging.output(t, has_dense_rows(t))); };
  const auto input = [&](const Tensor& t) { return view_of(staging.input(t, has_dense_rows(t))); };
  const KvCopy copy{{output(keys_out), output(values_out)},
                    {input(keys), input(values)},
                    int(keys.size(0)),
                    int(keys.size(1)),
                    int(keys.size(2)),
                    int(keys.size(3))};
  launch_copy_kv(copy, engine_dtype(keys.scalar_type()), engine_dtype(keys_out.scalar_type()), scope.device(),
                 scope.stream());
  staging.deliver();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(awq_kernels, CUDA, library) { library.impl("copy_kv", TORCH_BOX(&copy_kv)); }

}  // namespace awq
