// The only file that includes torch, and only its stable ABI.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <stdexcept>
#include <string>

#include "core/common.h"
#include "core/device.h"

namespace awq {

using Tensor = torch::stable::Tensor;
using ScalarType = torch::headeronly::ScalarType;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// Makes a tensor's GPU current for one call, and finds torch's current stream on it.
class DeviceScope {
 public:
  explicit DeviceScope(int index);

  const Device& device() const { return device_; }
  Stream stream() const { return stream_; }

  // Contiguous, from torch's allocator.
  Tensor empty(Sizes sizes, ScalarType dtype) const;

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  const Device& device_;
  Stream stream_;
};

}  // namespace awq
