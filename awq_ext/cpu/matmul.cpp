#include "cpu/matmul.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "cpu/instruction_sets.h"

namespace awq::cpu {
namespace {

// Rows of x that share one decoding of the weights. A block of them stays in the second level of the cache,
// and so do a task's sums.
constexpr int64_t kMostRows = 288, kMostSums = 1 << 15;
// About the weights whose work costs as much as waking a thread.
constexpr int64_t kWeightsGrain = 1 << 17;

void stage_row(const Operands& operands, int64_t k, int64_t row, float* staged, int64_t block_stride) {
  const int64_t stride = operands.x.step();
  operands.x.visit(0, 0, row, [&](auto* x) {
    for (int64_t first = 0; first < k; first += kBlock, staged += block_stride) {
      const int64_t count = std::min<int64_t>(kBlock, k - first);
      if (operands.sources) {
        for (int64_t index = 0; index < count; ++index) {
          const int64_t source = operands.sources[first + index];
          staged[index] = source >= 0 && source < operands.x_width ? float(x[source * stride]) : 0;
        }
      } else {
        for (int64_t index = 0; index < count; ++index) staged[index] = x[(first + index) * stride];
      }
      std::fill(staged + count, staged + kBlock, 0.f);
    }
  });
}

float gated(Gate gate, float value, float factor) {
  // GELU as a sigmoid too: 1 + tanh would cancel for negative gates.
  const float slope = gate == Gate::kSilu ? 1 : 1.5957691216f + 0.0713548163f * value * value;
  return value / (1 + std::exp(-value * slope)) * factor;
}

// Takes a row's sums for `count` columns from `first`, in order, through the fusion and into y.
void finish_row(const Operands& operands, int64_t row, int64_t first, int64_t count, float* sums) {
  for (const View& term : {operands.bias, operands.residual}) {
    if (!term.data) continue;
    term.visit(0, 0, row, [&](auto* values) {
      for (int64_t index = 0; index < count; ++index)
        sums[index] += float(values[(first + index) * term.step()]);
    });
  }
  if (operands.gate != Gate::kNone) {
    first /= 2, count /= 2;
    for (int64_t index = 0; index < count; ++index)
      sums[index] = gated(operands.gate, sums[2 * index], sums[2 * index + 1]);
  }
  operands.y.visit(0, 0, row, [&](auto* y) {
    for (int64_t index = 0; index < count; ++index) y[(first + index) * operands.y.step()] = sums[index];
  });
}

void multiply_strips(const Kernel& kernel, const Matrix& matrix, const Operands& operands, Strips strips,
                     const float* staged, int64_t first_row, int rows) {
  const int width = kernel.width, lanes = width / kernel.interleave;
  const int64_t stride = strips.count * width, count = std::min(stride, matrix.n - strips.first_column);
  std::vector<float> sums(rows * stride), in_order(stride);
  kernel.accumulate(matrix, strips, staged, rows, sums.data());
  for (int row = 0; row < rows; ++row) {
    for (int64_t start = 0; start < count; start += width) {
      const float* strip = &sums[row * stride + start];
      float* own = &in_order[start];
      for (int vector = 0; vector < kernel.interleave; ++vector) {
        for (int lane = 0; lane < lanes; ++lane) own[lane * kernel.interleave + vector] = *strip++;
      }
      if (start + width > count)
        std::copy(own + start + width - count, own + width, own);  // less the overlap
    }
    if (kernel.is_tiled) {
      const float* scales = static_cast<const float*>(matrix.extra) + strips.first_column;
      for (int64_t index = 0; index < count; ++index) in_order[index] *= scales[index];
    }
    finish_row(operands, first_row + row, strips.first_column, count, in_order.data());
  }
}

}  // namespace

const Kernel* find_kernel(std::string_view layout, const Matrix& matrix, int widest) {
  for (int index = widest; index >= 0; --index) {
    for (const Kernel* kernel = usable_sets()[index]->matmuls; kernel->layout; ++kernel) {
      const bool has_whole_groups =
          matrix.group_size % kernel->row_multiple == 0 || matrix.group_size >= matrix.k;
      const bool has_whole_rows = matrix.k % kernel->row_multiple == 0 || kernel->is_tiled;
      if (kernel->layout == layout && kernel->width <= matrix.n && has_whole_groups && has_whole_rows)
        return kernel;
    }
  }
  return nullptr;
}

void multiply(const Kernel& kernel, const Matrix& matrix, const Operands& operands) {
  if (operands.m == 0) return;
  const int64_t padded_k = ceil_div(matrix.k, kBlock) * kBlock, width = kernel.width;
  const int64_t most_rows = ceil_div(operands.m, ceil_div(operands.m, kMostRows));
  const std::unique_ptr<float[]> staged(new float[most_rows * padded_k]);
  for (int64_t first_row = 0; first_row < operands.m; first_row += most_rows) {
    const int rows = int(std::min(most_rows, operands.m - first_row));
    parallel_for(rows, ceil_div(kElementsGrain, padded_k), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        stage_row(operands, matrix.k, first_row + row, &staged[row * kBlock], rows * kBlock);
    });
    const int64_t most_strips = ceil_div(kMostSums, rows * width);
    parallel_for(ceil_div(matrix.n, width), ceil_div(kWeightsGrain, padded_k * width * rows),
                 [&](int64_t begin, int64_t end) {
                   const int64_t step = ceil_div(end - begin, ceil_div(end - begin, most_strips));
                   for (int64_t strip = begin; strip < end; strip += step) {
                     multiply_strips(kernel, matrix, operands, {strip * width, std::min(step, end - strip)},
                                     staged.get(), first_row, rows);
                   }
                 });
  }
}

void expand(const Kernel& kernel, const Matrix& matrix, int64_t first_column, int64_t count,
            uint16_t* dense) {
  parallel_for(ceil_div(matrix.k, kBlock), ceil_div(kWeightsGrain, kBlock * count),
               [&](int64_t begin, int64_t end) {
                 for (int64_t block = begin; block < end; ++block)
                   kernel.expand(matrix, {first_column, count / kernel.width}, int(block * kBlock), dense);
               });
}

}  // namespace awq::cpu
