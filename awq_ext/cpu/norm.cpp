#include "cpu/norm.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace awq::cpu {

constexpr float kFloat16Saturation = 64512;

float inverse_rms(const float* values, int64_t count, float eps) {
  double squares = 0;
  for (int64_t index = 0; index < count; ++index) squares += values[index] * values[index];
  return 1 / std::sqrt(float(squares / count) + eps);
}

void normalize(const Norm& norm) {
  const int64_t width = norm.width;
  parallel_for(norm.rows, ceil_div(kElementsGrain, width), [&](int64_t begin, int64_t end) {
    std::vector<float> values(width), gains(width), addends(norm.residual.data ? width : 0);
    norm.weight.read(0, 0, 0, width, gains.data());
    if (norm.adds_one) {
      for (float& gain : gains) gain += 1;
    }
    const float most = norm.x.type == Float::kHalf ? kFloat16Saturation : INFINITY;
    for (int64_t row = begin; row < end; ++row) {
      norm.x.read(0, 0, row, width, values.data());
      if (norm.residual.data) {  // the norm is of the rounded sum
        norm.residual.read(0, 0, row, width, addends.data());
        for (int64_t index = 0; index < width; ++index) values[index] += addends[index];
        norm.residual.write(0, 0, row, width, values.data());
        norm.residual.read(0, 0, row, width, values.data());
      }
      const float factor = inverse_rms(values.data(), width, norm.eps);
      for (int64_t index = 0; index < width; ++index)
        values[index] = std::clamp(values[index] * factor * gains[index], -most, most);
      norm.out.write(0, 0, row, width, values.data());
    }
  });
}

}  // namespace awq::cpu
