// Whether elements share memory. kernels_py/_base/overlap.py decides the same for other devices.
#pragma once

#include "bindings/torch_api.h"

namespace awq {

// Judged by the first and last bytes, so tensors that interleave count too.
bool may_overlap(const Tensor& a, const Tensor& b);

// These two are exact.
bool overlap(const Tensor& a, const Tensor& b);
bool overlaps_itself(const Tensor& tensor);

}  // namespace awq
