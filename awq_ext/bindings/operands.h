// What the ops of every layout do with their operands. The checks follow those of kernels_py.
#pragma once

#include <climits>

#include "bindings/arguments.h"
#include "bindings/blas.h"
#include "bindings/fusion.h"
#include "bindings/overlap.h"
#include "bindings/planner.h"
#include "bindings/staging.h"
#include "matmul/dispatch.h"

namespace awq {

// Devices and dtypes. `qzeros` holds words, or else offsets of the scales' type.
void check_packed(const Tensor& qweight, ScalarType word, const Tensor& scales, const Tensor& qzeros,
                  bool has_offsets = false);
void check_x(const Tensor& x, const Tensor& qweight, const Tensor& scales);
void check_width(const Tensor& x, int64_t k);
void check_out(const Tensor& out, const Tensor& x, int64_t n, const FusionArguments& fusion);
void check_divisor(int64_t group_size, int64_t k);
// Kernels read a handle's tables before the previous kernel has finished, so no copy can stand in for one.
void check_table(const char* name, const Tensor& table, const char* weights_name, const Tensor& weights);

// `x` itself if its rows are whole, aligned 16-byte vectors, at most `max_stride` apart. Otherwise a copy
// padded to be so.
Tensor with_aligned_rows(const Tensor& x, const DeviceScope& scope, int64_t max_stride = INT_MAX);

// x[:, sources], with zeros for the sources that are no column of x.
Tensor gathered(const Tensor& x, const Tensor& sources, const DeviceScope& scope);

// What the planner must know of W beyond its size.
struct Quantization {
  int group_size;
  ScalarType scale_dtype;
  int bits = 4;
  int shared_weights = 0;
};

template <class Layout>
Problem problem_of(const Tensor& y, const Layout& weights, const Quantization& quantization,
                   int experts = 0) {
  return {int(y.size(0)),
          weights.k,
          round_up(weights.n, 8),
          quantization.group_size,
          engine_dtype(y.scalar_type()),
          engine_dtype(quantization.scale_dtype),
          &Layout::kTraits,
          quantization.bits,
          weights.n % 8 != 0,
          experts,
          quantization.shared_weights};
}

// All but x.
Buffers buffers_for(const Tensor& y, bool is_apart_from_x, const Problem& problem, const Plan& plan,
                    const FusionArguments& fusion, Staging& staging);

// y = x @ W through the fusion, for checked operands and a y that is not empty.
template <class Layout>
void multiply(const Tensor& y, const Tensor& x, const Layout& weights, const Quantization& quantization,
              const FusionArguments& fusion, Staging& staging, int experts = 0) {
  const DeviceScope& scope = staging.scope();
  const Problem problem = problem_of(y, weights, quantization, experts);
  const Plan plan = plan_for(problem, scope.device());
  const bool is_blas = plan.tile().loop == MainLoop::kBlas;
  const Tensor rows = with_aligned_rows(x, scope, is_blas ? kMaxBlasStride : INT_MAX);
  Buffers buffers = buffers_for(y, !may_overlap(y, rows), problem, plan, fusion, staging);
  buffers.x = rows.data_ptr(), buffers.x_stride = rows.stride(0);
  if (is_blas) {
    typename FormTraits<Layout>::Matrix matrix = weights;
    const float* column_scales = nullptr;  // they come last, since float16 may not hold the weights with them
    if constexpr (Layout::kTraits.scales.has_column_scales) std::swap(column_scales, matrix.column_scales);
    multiply_by_blas(problem, plan, buffers, scope, column_scales, [&](const DenseColumns& dense) {
      dequantize(matrix, problem.scale_dtype, dense, scope.device(), scope.stream());
    });
  } else {
    launch_matmul<Layout>({problem, plan, weights, buffers}, scope.device(), scope.stream());
  }
  staging.deliver();
}

}  // namespace awq
