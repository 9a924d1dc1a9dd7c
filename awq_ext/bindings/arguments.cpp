#include "bindings/arguments.h"

#include <algorithm>
#include <stdexcept>

#include "bindings/overlap.h"

namespace awq {
namespace {

std::string device_of(const Tensor& tensor) {
  if (tensor.is_cuda()) return "cuda:" + std::to_string(tensor.get_device_index());
  return tensor.is_cpu() ? "cpu" : "another kind of device";
}

void expect_defined(const char* name, const Tensor& tensor) {
  if (!tensor.defined()) reject(name, "a tensor", "None");
}

}  // namespace

std::string name_of(ScalarType dtype) {
  switch (dtype) {
      // clang-format off
    case ScalarType::Half: return "float16";
    case ScalarType::BFloat16: return "bfloat16";
    case ScalarType::Float: return "float32";
    case ScalarType::Double: return "float64";
    case ScalarType::Byte: return "uint8";
    case ScalarType::Char: return "int8";
    case ScalarType::Short: return "int16";
    case ScalarType::Int: return "int32";
    case ScalarType::Long: return "int64";
    case ScalarType::Bool: return "bool";
    default: return torch::headeronly::toString(dtype);
      // clang-format on
  }
}

std::string to_string(Sizes sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

void reject(const char* name, const std::string& expected, const std::string& got) {
  throw std::invalid_argument(std::string(name) + ": expected " + expected + ", got " + got);
}

void expect_dtype(const char* name, const Tensor& tensor, std::initializer_list<ScalarType> allowed) {
  const ScalarType dtype = tensor.scalar_type();
  if (std::find(allowed.begin(), allowed.end(), dtype) != allowed.end()) return;
  std::string expected;
  for (const ScalarType each : allowed) expected += (expected.empty() ? "" : " or ") + name_of(each);
  reject(name, expected, name_of(dtype));
}

void expect_any_float(const char* name, const Tensor& tensor) {
  expect_dtype(name, tensor, {ScalarType::Half, ScalarType::BFloat16, ScalarType::Float});
}

void expect_shape(const char* name, const Tensor& tensor, Sizes sizes) {
  if (!tensor.sizes().equals(sizes)) reject(name, "shape " + to_string(sizes), to_string(tensor.sizes()));
}

void expect_tensor(const char* name, const Tensor& tensor, ScalarType dtype, Sizes sizes) {
  expect_dtype(name, tensor, {dtype});
  expect_shape(name, tensor, sizes);
}

void expect_same_device(const char* name, const Tensor& tensor, const char* other_name, const Tensor& other) {
  expect_defined(other_name, other);
  expect_defined(name, tensor);
  if (tensor.is_cuda() && other.is_cuda() && tensor.get_device_index() == other.get_device_index()) return;
  if (tensor.is_cpu() && other.is_cpu()) return;
  reject(name, std::string("the device of ") + other_name + " (" + device_of(other) + ")", device_of(tensor));
}

void expect_on_device_of(const char* other_name, const Tensor& other, std::initializer_list<Named> tensors) {
  for (const Named& each : tensors) expect_same_device(each.name, each.tensor, other_name, other);
}

void expect_indices(const char* name, const Tensor& tensor, int64_t least) {
  expect_dtype(name, tensor, {ScalarType::Int});
  if (tensor.dim() != 1) reject(name, "one axis", "shape " + to_string(tensor.sizes()));
  if (tensor.size(0) < least)
    reject(name, "at least " + std::to_string(least) + " elements", std::to_string(tensor.size(0)));
}

void expect_writable(std::initializer_list<Named> outputs) {
  for (const auto& [name, tensor] : outputs) {
    if (overlaps_itself(tensor))
      reject(name, "an output whose elements do not share memory", "strides " + to_string(tensor.strides()));
  }
  for (auto earlier = outputs.begin(); earlier != outputs.end(); ++earlier) {
    for (auto later = earlier + 1; later != outputs.end(); ++later) {
      if (overlap(earlier->tensor, later->tensor))
        reject(later->name, "memory of its own", std::string("that of ") + earlier->name);
    }
  }
}

int checked_size(const char* name, int64_t size, Limit limit) {
  if (size > int64_t{1} << int(limit))
    reject(name, "at most 2^" + std::to_string(int(limit)), std::to_string(size));
  return int(size);
}

}  // namespace awq
