// Argument checks. They throw std::invalid_argument, which Python sees as ValueError, and word their messages
// as kernels_py/_base/arguments.py does for other devices.
#pragma once

#include <initializer_list>
#include <string>

#include "bindings/torch_api.h"

namespace awq {

// The largest sizes, as powers of two. kernels_py/_base/arguments.py has the same, and the reasons.
enum class Limit { kDepth = 20, kWidth = 24, kRows = 30 };

struct Named {
  const char* name;
  const Tensor& tensor;
};

std::string name_of(ScalarType dtype);
std::string to_string(Sizes sizes);

[[noreturn]] void reject(const char* name, const std::string& expected, const std::string& got);

void expect_dtype(const char* name, const Tensor& tensor, std::initializer_list<ScalarType> allowed);
void expect_any_float(const char* name, const Tensor& tensor);
void expect_shape(const char* name, const Tensor& tensor, Sizes sizes);
void expect_tensor(const char* name, const Tensor& tensor, ScalarType dtype, Sizes sizes);
// Also refuses None, which the dispatcher lets through.
void expect_same_device(const char* name, const Tensor& tensor, const char* other_name, const Tensor& other);
void expect_on_device_of(const char* other_name, const Tensor& other, std::initializer_list<Named> tensors);
// A vector of int32.
void expect_indices(const char* name, const Tensor& tensor, int64_t least = 0);
// Refuses an expanded output.
void expect_writable(std::initializer_list<Named> outputs);
int checked_size(const char* name, int64_t size, Limit limit);

inline DType engine_dtype(ScalarType dtype) {
  if (dtype == ScalarType::Float) return DType::kFloat32;
  if (dtype == ScalarType::Byte) return DType::kE5m2;
  return dtype == ScalarType::Half ? DType::kFloat16 : DType::kBFloat16;
}

}  // namespace awq
