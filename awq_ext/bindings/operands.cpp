#include "bindings/operands.h"

namespace awq {

void check_packed(const Tensor& qweight, ScalarType word, const Tensor& scales, const Tensor& qzeros,
                  bool has_offsets) {
  expect_same_device("scales", scales, "qweight", qweight);
  expect_same_device("qzeros", qzeros, "qweight", qweight);
  expect_dtype("qweight", qweight, {word});
  expect_dtype("scales", scales, {ScalarType::Half, ScalarType::BFloat16});
  expect_dtype("qzeros", qzeros, {has_offsets ? scales.scalar_type() : word});
}

void check_x(const Tensor& x, const Tensor& qweight, const Tensor& scales) {
  expect_same_device("x", x, "qweight", qweight);
  expect_dtype("x", x, {ScalarType::Half, ScalarType::BFloat16});
  if (x.scalar_type() == ScalarType::Half && scales.scalar_type() != ScalarType::Half)
    reject("scales", "float16 when x is float16", name_of(scales.scalar_type()));
}

void check_width(const Tensor& x, int64_t k) {
  if (x.dim() != 2 || x.size(1) != k)
    reject("x", "shape [M, " + std::to_string(k) + "]", to_string(x.sizes()));
  checked_size("M", x.size(0), Limit::kRows);
}

void check_out(const Tensor& out, const Tensor& x, int64_t n, const FusionArguments& fusion) {
  if (x.dim() != 2) reject("x", "shape [M, K]", to_string(x.sizes()));
  expect_same_device("out", out, "x", x);
  expect_dtype("out", out, {x.scalar_type()});
  const int m = checked_size("M", x.size(0), Limit::kRows);
  expect_shape("out", out, {m, fusion.check(x, n)});
  expect_writable({{"out", out}});
}

void check_divisor(int64_t group_size, int64_t k) {
  if (group_size <= 0 || k % group_size != 0)
    reject("group_size", "a divisor of K = " + std::to_string(k), std::to_string(group_size));
}

void check_table(const char* name, const Tensor& table, const char* weights_name, const Tensor& weights) {
  expect_same_device(name, table, weights_name, weights);
  expect_dtype(name, table, {ScalarType::Int});
  if (!table.is_contiguous() || !is_aligned(table.data_ptr()))
    reject(name, "a contiguous tensor aligned to 16 bytes", "one that is not");
}

Tensor with_aligned_rows(const Tensor& x, const DeviceScope& scope, int64_t max_stride) {
  const int64_t k = x.size(1), padded_k = round_up<int64_t>(k, 8);
  const bool rows_aligned = is_aligned(x.data_ptr()) && x.stride(0) % 8 == 0 && x.stride(0) >= k;
  if (k == padded_k && rows_aligned && x.stride(0) <= max_stride && x.stride(1) == 1) return x;
  Tensor padded = scope.empty({x.size(0), padded_k}, x.scalar_type());
  if (k < padded_k) torch::stable::zero_(padded);
  Tensor rows = torch::stable::narrow(padded, 1, 0, k);
  return torch::stable::copy_(rows, x);
}

Buffers buffers_for(const Tensor& y, bool is_apart_from_x, const Problem& problem, const Plan& plan,
                    const FusionArguments& fusion, Staging& staging) {
  const bool is_usable = !problem.n_is_padded && y.is_contiguous() && is_aligned(y.data_ptr()) &&
                         is_apart_from_x && !fusion.overlaps(y);
  return {nullptr,
          0,
          is_usable ? y.data_ptr() : staging.blank_rows(y, fusion.gate ? problem.n / 2 : problem.n),
          staging.scratch<float>(workspace_floats(problem, plan)),
          fusion.stage(staging, problem.n),
          plan.needs_stamp() ? new_stamp() : 0};
}

Tensor gathered(const Tensor& x, const Tensor& sources, const DeviceScope& scope) {
  const int k = checked_size("K", x.size(1), Limit::kDepth);
  const Tensor rows = with_aligned_rows(x, scope);
  Tensor result = scope.empty({x.size(0), sources.size(0)}, x.scalar_type());
  launch_gather({rows.data_ptr(), rows.stride(0), static_cast<const int*>(sources.data_ptr()),
                 result.data_ptr(), int(x.size(0)), k, int(sources.size(0))},
                scope.device(), scope.stream());
  return result;
}

}  // namespace awq
