// The steps between a decoder's GEMMs. Plain C++. Strides are in elements, and no size is zero.
#pragma once

#include "core/common.h"
#include "core/device.h"

namespace awq {

struct Rows {
  void* data;
  int64_t stride;
};

// Rows that are whole 16-byte vectors must be aligned, so that the width alone decides the order of the sum.
// `out` may be `x`. If there is a residual, x is added to it in place, and the rounded sum is normalized.
struct Norm {
  Rows x, residual, out;
  const void* weight;
  int rows, width;
  float eps;
  bool adds_one;  // to the weight
};

void launch_rms_norm(const Norm& norm, DType dtype, const Device& device, Stream stream);

// Normalizes the sum of x and the addends, which stays in fp32. `norm.residual`, if any, gets it rounded.
struct NormOfSum {
  Norm norm;
  Rows addends[2];  // the second may be null
};

void launch_rms_norm(const NormOfSum& sum, DType dtype, const Device& device, Stream stream);

// A row of x holds `width` gates, and then as many factors.
struct Activation {
  Rows x, out;
  int rows, width;
};

void launch_silu_and_mul(const Activation& activation, DType dtype, const Device& device, Stream stream);

struct TokenHeads {
  void* data;
  int64_t token_stride, head_stride;
  int heads;  // may be zero
};

// A row of the table holds `pairs` cosines, and then as many sines.
struct Rotary {
  TokenHeads query, key;
  TokenHeads query_out, key_out;  // may be the same; they get only the elements that turn
  const int64_t* positions;
  Rows table;
  int64_t table_rows;
  int tokens, pairs;
};

void launch_rotary(const Rotary& rotary, DType dtype, const Device& device, Stream stream);

}  // namespace awq
