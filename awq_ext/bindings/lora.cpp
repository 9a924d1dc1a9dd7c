// The CUDA side of kernels_py/_ops/lora.py.
#include "ops/lora.h"

#include "bindings/arguments.h"
#include "bindings/staging.h"

namespace awq {
namespace {

using MaybeTensor = std::optional<Tensor>;

struct Part {
  const char *a_name, *b_name;
  const MaybeTensor &a, &b;
  double scale;
  int64_t width;
};

// Gives the rank. `dtype` is that of the adapters so far, if there were any.
int check_adapter(const Part& part, const Tensor& x, std::optional<ScalarType>& dtype) {
  if (part.a.has_value() != part.b.has_value())
    reject(part.b_name, std::string("a tensor just if ") + part.a_name + " is one",
           part.b ? "a tensor" : "None");
  if (!part.a) return 0;
  const Tensor &a = *part.a, &b = *part.b;
  expect_on_device_of("x", x, {{part.a_name, a}, {part.b_name, b}});
  expect_dtype(part.a_name, a, {x.scalar_type(), ScalarType::Float});
  if (a.dim() != 2) reject(part.a_name, "shape [R, K]", to_string(a.sizes()));
  const int rank = checked_size("R", a.size(0), Limit::kDepth);
  dtype = dtype.value_or(a.scalar_type());
  expect_tensor(part.a_name, a, *dtype, {rank, x.size(1)});
  expect_tensor(part.b_name, b, *dtype, {part.width, rank});
  return rank;
}

Tensor add_lora(const Tensor& y, const Tensor& x, const MaybeTensor& a0, const MaybeTensor& b0, double scale0,
                const MaybeTensor& a1, const MaybeTensor& b1, double scale1, const MaybeTensor& a2,
                const MaybeTensor& b2, double scale2, int64_t width1, int64_t width2, bool is_interleaved,
                const MaybeTensor& residual, int64_t gate) {
  expect_on_device_of("x", x, {{"y", y}});
  expect_dtype("x", x, {ScalarType::Half, ScalarType::BFloat16});
  if (x.dim() != 2) reject("x", "shape [M, K]", to_string(x.sizes()));
  if (y.dim() != 2) reject("y", "shape [M, N]", to_string(y.sizes()));
  const int m = checked_size("M", x.size(0), Limit::kRows), k = checked_size("K", x.size(1), Limit::kDepth),
            n = checked_size("N", y.size(1), Limit::kWidth);
  expect_tensor("y", y, x.scalar_type(), {m, n});
  const auto reject_widths = [&](const std::string& expected) {
    reject("width1 and width2", expected + " N = " + std::to_string(n), to_string({width1, width2}));
  };
  if (width1 < 0 || width2 < 0 || width1 > n - width2) reject_widths("parts of");
  if ((is_interleaved || gate) && (2 * width1 != n || width2 != 0)) reject_widths("half and none of");
  if (gate < 0 || gate > int(Gate::kGeluTanh)) reject("gate", "0, 1 or 2", std::to_string(gate));
  if (gate && residual) reject("residual", "None, with a gate", "a tensor");
  if (residual) {
    expect_same_device("residual", *residual, "x", x);
    expect_tensor("residual", *residual, x.scalar_type(), {m, n});
  }
  const Part parts[kLoraParts] = {{"a0", "b0", a0, b0, scale0, n - width1 - width2},
                                  {"a1", "b1", a1, b1, scale1, width1},
                                  {"a2", "b2", a2, b2, scale2, width2}};
  Lora lora{};
  std::optional<ScalarType> dtype;
  for (int i = 0; i < kLoraParts; ++i) lora.parts[i].rank = check_adapter(parts[i], x, dtype);

  const DeviceScope scope(x.get_device_index());
  Tensor out = scope.empty({m, gate ? n / 2 : n}, x.scalar_type());
  if (out.numel() == 0) return out;
  Staging staging(scope);
  lora.m = m, lora.k = round_up(k, 8), lora.n = n;
  lora.step = is_interleaved ? 2 : 1, lora.gate = Gate(gate), lora.is_wide = dtype == ScalarType::Float;
  lora.out = out.data_ptr(), lora.y = staging.contiguous(y), lora.x = staging.padded(x, lora.k);
  if (residual) lora.residual = staging.contiguous(*residual);
  for (int i = 0, start = 0; i < kLoraParts; start += is_interleaved ? 1 : int(parts[i].width), ++i) {
    LoraPart& part = lora.parts[i];
    part.start = start, part.width = int(parts[i].width);
    if (part.rank == 0) continue;
    part.a = staging.padded(*parts[i].a, lora.k), part.b = staging.aligned(*parts[i].b);
    part.scale = float(parts[i].scale);
  }
  launch_lora(lora, staging.scratch<float>(workspace_floats(lora)), engine_dtype(x.scalar_type()),
              scope.device(), scope.stream());
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(awq_kernels, CUDA, library) { library.impl("add_lora", TORCH_BOX(&add_lora)); }

}  // namespace awq
