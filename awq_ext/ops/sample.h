// Chooses each sequence's next token from its logits. Plain C++.
#pragma once

#include "core/common.h"
#include "core/device.h"

namespace awq {

// kernels_py/_ops/sample.py has the same.
enum Status : int64_t { kRunning, kFinished, kHasNoDistribution };

struct Sampling {
  const void* logits;  // [rows, vocabulary]
  int64_t row_stride;
  int rows, vocabulary;
  const float* settings;  // temperature (0 for greedy), top k (0 for all), top p, min p
  const int64_t* seeds;   // [rows]
  const int64_t* stops;   // the token for padding, and then those that finish a row
  int stop_count;
  int64_t *tokens, *statuses;  // [rows]
};

void launch_sample(const Sampling& sampling, DType dtype, const Device& device, Stream stream);

}  // namespace awq
