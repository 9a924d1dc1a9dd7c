// The CUDA side of kernels_py/_ops/norm.py, activation.py and rotary.py.
#include "ops/elementwise.h"

#include <functional>
#include <numeric>
#include <tuple>

#include "bindings/arguments.h"
#include "bindings/staging.h"

namespace awq {
namespace {

int last_axis(const Tensor& tensor) { return int(tensor.dim()) - 1; }
int64_t width_of(const Tensor& tensor) { return tensor.size(last_axis(tensor)); }

int64_t count_rows(const Tensor& tensor) {
  const Sizes sizes = tensor.sizes();
  return std::accumulate(sizes.begin(), sizes.end() - 1, int64_t{1}, std::multiplies<>());
}

// The leading axes as one.
std::optional<Rows> as_rows(const Tensor& tensor) {
  const auto stride = merged_stride(tensor, 0, last_axis(tensor));
  if (!stride || !has_dense_rows(tensor)) return {};
  return Rows{tensor.data_ptr(), *stride};
}

bool suits_a_norm(const Tensor& tensor) {
  const int vector = 16 / tensor.element_size();
  const auto view = as_rows(tensor);
  return view && (width_of(tensor) % vector != 0 || (is_aligned(view->data) && view->stride % vector == 0));
}

// Gives a norm with its sizes alone.
Norm checked_norm(const Tensor& x, const Tensor& weight, double eps) {
  expect_same_device("weight", weight, "x", x);
  expect_any_float("x", x);
  if (x.dim() == 0) reject("x", "shape [..., C]", "[]");
  expect_tensor("weight", weight, x.scalar_type(), {width_of(x)});
  Norm norm{};
  norm.width = checked_size("C", width_of(x), Limit::kWidth);
  norm.rows = checked_size("rows", count_rows(x), Limit::kRows);
  norm.eps = float(eps);
  return norm;
}

void expect_like_x(const char* name, const Tensor& tensor, const Tensor& x) {
  expect_same_device(name, tensor, "x", x);
  expect_tensor(name, tensor, x.scalar_type(), x.sizes());
}

void normalize(const Tensor& x, const Tensor* residual, const Tensor& weight, double eps, const Tensor& out,
               bool adds_one) {
  Norm norm = checked_norm(x, weight, eps);
  expect_like_x("out", out, x);
  if (residual) {
    expect_like_x("residual", *residual, x);
    expect_writable({{"residual", *residual}, {"out", out}});
  } else {
    expect_writable({{"out", out}});
  }
  if (x.numel() == 0) return;

  const DeviceScope scope(x.get_device_index());
  Staging staging(scope);
  const Tensor target = staging.output(out, suits_a_norm(out));
  if (residual) norm.residual = *as_rows(staging.output(*residual, suits_a_norm(*residual)));
  const bool is_in_place = x.data_ptr() == out.data_ptr() && x.strides().equals(out.strides());
  norm.x = *as_rows(is_in_place ? target : staging.input(x, suits_a_norm(x)));
  norm.out = *as_rows(target), norm.adds_one = adds_one;
  norm.weight = staging.input(weight, suits_a_norm(weight)).data_ptr();
  launch_rms_norm(norm, engine_dtype(x.scalar_type()), scope.device(), scope.stream());
  staging.deliver();
}

void rms_norm(const Tensor& x, const Tensor& weight, double eps, const Tensor& out, bool adds_one) {
  normalize(x, nullptr, weight, eps, out, adds_one);
}

void add_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight, double eps,
                  const Tensor& out, bool adds_one) {
  normalize(x, &residual, weight, eps, out, adds_one);
}

std::tuple<Tensor, Tensor> rms_norm_of_sum(const Tensor& x, const Tensor& second, std::optional<Tensor> third,
                                           const Tensor& weight, double eps, bool gives_sum) {
  NormOfSum sum{checked_norm(x, weight, eps)};
  expect_like_x("second", second, x);
  if (third) expect_like_x("third", *third, x);

  const DeviceScope scope(x.get_device_index());
  const Tensor out = scope.empty(x.sizes(), x.scalar_type());
  const Tensor total =
      gives_sum ? scope.empty(x.sizes(), x.scalar_type()) : scope.empty({0}, x.scalar_type());
  if (x.numel() == 0) return {out, total};
  Staging staging(scope);
  const auto rows = [&](const Tensor& input) { return *as_rows(staging.input(input, suits_a_norm(input))); };
  sum.norm.x = rows(x), sum.addends[0] = rows(second), sum.norm.weight = rows(weight).data;
  if (third) sum.addends[1] = rows(*third);
  sum.norm.out = *as_rows(out);
  if (gives_sum) sum.norm.residual = *as_rows(total);
  launch_rms_norm(sum, engine_dtype(x.scalar_type()), scope.device(), scope.stream());
  return {out, total};
}

void silu_and_mul(const Tensor& x, const Tensor& out) {
  expect_same_device("out", out, "x", x);
  expect_any_float("x", x);
  if (x.dim() == 0 || width_of(x) % 2 != 0) reject("x", "shape [..., 2 * d]", to_string(x.sizes()));
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes.back() /= 2;
  expect_tensor("out", out, x.scalar_type(), sizes);
  const int width = checked_size("d", sizes.back(), Limit::kWidth);
  const int rows = checked_size("rows", count_rows(x), Limit::kRows);
  expect_writable({{"out", out}});
  if (x.numel() == 0) return;

  const DeviceScope scope(x.get_device_index());
  Staging staging(scope);
  const Tensor target = staging.output(out, as_rows(out).has_value());
  const Tensor source = staging.input(x, as_rows(x).has_value());
  launch_silu_and_mul({*as_rows(source), *as_rows(target), rows, width}, engine_dtype(x.scalar_type()),
                      scope.device(), scope.stream());
  staging.deliver();
}

// Returns how many leading axes count the tokens.
int check_heads(const char* name, const Tensor& heads, int64_t tokens, int64_t head_size) {
  int64_t leading = 1;
  for (int axes = 0; axes < heads.dim(); leading *= heads.size(axes++)) {
    if (leading == tokens && width_of(heads) % head_size == 0) return axes;
  }
  reject(name,
         "leading axes of " + std::to_string(tokens) + " tokens, then whole heads of size " +
             std::to_string(head_size),
         "shape " + to_string(heads.sizes()));
}

std::optional<TokenHeads> as_heads(const Tensor& tensor, int token_axes, int tokens, int64_t head_size) {
  if (tensor.numel() == 0) return TokenHeads{};
  const auto token_stride = merged_stride(tensor, 0, token_axes);
  std::optional<int64_t> head_stride;
  if (width_of(tensor) == head_size) {
    head_stride = merged_stride(tensor, token_axes, last_axis(tensor));
  } else if (merged_stride(tensor, token_axes, int(tensor.dim()))) {
    head_stride = head_size;
  }
  if (!token_stride || !head_stride || !has_dense_rows(tensor)) return {};
  return TokenHeads{tensor.data_ptr(), *token_stride, *head_stride, int(tensor.numel() / tokens / head_size)};
}

void rotary_neox(const Tensor& positions, const Tensor& query, const Tensor& key, int64_t head_size,
                 const Tensor& table) {
  expect_on_device_of("query", query, {{"positions", positions}, {"key", key}, {"cos_sin_cache", table}});
  expect_dtype("positions", positions, {ScalarType::Long});
  expect_any_float("query", query);
  expect_dtype("key", key, {query.scalar_type()});
  expect_dtype("cos_sin_cache", table, {query.scalar_type()});
  if (head_size < 1) reject("head_size", "1 or more", std::to_string(head_size));
  if (table.dim() != 2 || table.size(1) % 2 != 0 || table.size(1) > head_size)
    reject("cos_sin_cache", "shape [P, R] with R even and at most " + std::to_string(head_size),
           to_string(table.sizes()));
  const int tokens = checked_size("T", positions.numel(), Limit::kRows);
  if (table.size(0) == 0 && tokens > 0) reject("cos_sin_cache", "a row for each position", "no rows");
  const int query_axes = check_heads("query", query, tokens, head_size);
  const int key_axes = check_heads("key", key, tokens, head_size);
  if (tokens > 0)
    checked_size("elements of a token", query.numel() / tokens + key.numel() / tokens, Limit::kWidth);
  expect_writable({{"query", query}, {"key", key}});
  if (table.numel() == 0 || query.numel() + key.numel() == 0) return;

  const DeviceScope scope(query.get_device_index());
  Staging staging(scope);
  const auto stage = [&](const Tensor& heads, int axes) {
    const bool is_usable = as_heads(heads, axes, tokens, head_size).has_value();
    return *as_heads(staging.output(heads, is_usable), axes, tokens, head_size);
  };
  const TokenHeads queries = stage(query, query_axes), keys = stage(key, key_axes);
  launch_rotary(
      {queries, keys, queries, keys, staging.contiguous<int64_t>(positions),
       *as_rows(staging.input(table, has_dense_rows(table))), table.size(0), tokens, int(table.size(1) / 2)},
      engine_dtype(query.scalar_type()), scope.device(), scope.stream());
  staging.deliver();
}

std::tuple<Tensor, Tensor> rotate_joined(const Tensor& positions, const Tensor& joined, int64_t query_heads,
                                         int64_t key_heads, const Tensor& table) {
  expect_on_device_of("joined", joined, {{"positions", positions}, {"table", table}});
  expect_any_float("joined", joined);
  expect_dtype("table", table, {joined.scalar_type()});
  if (table.dim() != 2 || table.numel() == 0 || table.size(1) % 2 != 0)
    reject("table", "shape [P, D] with D even", to_string(table.sizes()));
  for (const auto& [name, heads] :
       {std::pair{"query_heads", query_heads}, std::pair{"key_heads", key_heads}}) {
    if (heads < 1) reject(name, "1 or more", std::to_string(heads));
    checked_size(name, heads, Limit::kWidth);
  }
  const int64_t size = table.size(1), width = (query_heads + key_heads) * size;
  if (joined.dim() != 2 || joined.size(1) < width)
    reject("joined", "shape [T, " + std::to_string(width) + " or more]", to_string(joined.sizes()));
  expect_tensor("positions", positions, ScalarType::Long, {joined.size(0)});
  const int tokens = checked_size("T", joined.size(0), Limit::kRows);
  checked_size("elements of a token", width, Limit::kWidth);

  const DeviceScope scope(joined.get_device_index());
  const Tensor query = scope.empty({tokens, query_heads * size}, joined.scalar_type());
  const Tensor key = scope.empty({tokens, key_heads * size}, joined.scalar_type());
  if (tokens == 0) return {query, key};
  Staging staging(scope);
  const Tensor source = staging.input(joined, has_dense_rows(joined));
  const auto heads_in = [&](const Tensor& rows, int64_t first, int64_t count) {
    return TokenHeads{static_cast<char*>(rows.data_ptr()) + first * size * rows.element_size(),
                      stride_of(rows, 0), size, int(count)};
  };
  launch_rotary(
      {heads_in(source, 0, query_heads), heads_in(source, query_heads, key_heads),
       heads_in(query, 0, query_heads), heads_in(key, 0, key_heads), staging.contiguous<int64_t>(positions),
       *as_rows(staging.input(table, has_dense_rows(table))), table.size(0), tokens, int(size / 2)},
      engine_dtype(joined.scalar_type()), scope.device(), scope.stream());
  return {query, key};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(awq_kernels, CUDA, library) {
  library.impl("rms_norm", TORCH_BOX(&rms_norm));
  library.impl("add_rms_norm", TORCH_BOX(&add_rms_norm));
  library.impl("rms_norm_of_sum", TORCH_BOX(&rms_norm_of_sum));
  library.impl("silu_and_mul", TORCH_BOX(&silu_and_mul));
  library.impl("rotary_neox", TORCH_BOX(&rotary_neox));
  library.impl("rotate_joined", TORCH_BOX(&rotate_joined));
}

}  // namespace awq
