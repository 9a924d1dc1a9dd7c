// RMSNorm, as kernels_py/_ops/norm.py defines it.
#pragma once

#include "cpu/operands.h"

namespace awq::cpu {

// `out` and `residual`, which may be absent, share no memory with anything else.
struct Norm {
  View out, x, residual, weight;
  int64_t rows, width;
  float eps;
  int adds_one;
};

void normalize(const Norm&);

// What scales these values to a mean square of 1.
float inverse_rms(const float* values, int64_t count, float eps);

}  // namespace awq::cpu
