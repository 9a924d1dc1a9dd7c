// Kernels take few kinds of strides, and inputs that no output overlaps. Copies stand in for other tensors.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "bindings/torch_api.h"

namespace awq {

// The stride that steps through the axes [begin, end) as through one, if any does. For one element it is 0.
std::optional<int64_t> merged_stride(const Tensor& tensor, int begin, int end);

inline int64_t stride_of(const Tensor& tensor, int axis) { return *merged_stride(tensor, axis, axis + 1); }

inline bool has_dense_rows(const Tensor& tensor) {
  const int last = int(tensor.dim()) - 1;
  return tensor.size(last) <= 1 || tensor.stride(last) == 1;
}

// What a launch sets the flags in its scratch to. No memory holds it, so nobody need clear that beforehand.
uint64_t new_stamp();

// For one call. It keeps its temporaries alive; they are contiguous and aligned. Stage outputs before inputs.
class Staging {
 public:
  explicit Staging(const DeviceScope& scope) : scope_(scope) {}

  const DeviceScope& scope() const { return scope_; }

  // The tensor if it is usable, and otherwise a copy that `deliver` writes back.
  Tensor output(const Tensor& tensor, bool is_usable);
  // The tensor if it is usable and lies apart from the outputs, and otherwise a copy.
  Tensor input(const Tensor& tensor, bool is_usable);
  // For a matrix that is overwritten whole: as many rows of `width` elements, whose first ones it is
  // delivered.
  void* blank_rows(const Tensor& matrix, int64_t width);
  void deliver();

  // Null for no elements.
  template <class T>
  T* scratch(int64_t count) {
    if (count == 0) return nullptr;
    return static_cast<T*>(
        temporaries_.emplace_back(scope_.empty({count * int64_t{sizeof(T)}}, ScalarType::Byte)).data_ptr());
  }

  template <class T>
  T* contiguous_output(const Tensor& tensor) {
    return static_cast<T*>(output(tensor, tensor.is_contiguous()).data_ptr());
  }

  template <class T = void>
  const T* contiguous(const Tensor& tensor) {
    return static_cast<const T*>(input(tensor, tensor.is_contiguous()).data_ptr());
  }

  // Contiguous too.
  template <class T = void>
  const T* aligned(const Tensor& tensor) {
    return static_cast<const T*>(
        input(tensor, tensor.is_contiguous() && is_aligned(tensor.data_ptr())).data_ptr());
  }

  // Aligned, with zeros after each row to make `width` elements.
  const void* padded(const Tensor& tensor, int64_t width);

 private:
  Tensor copy_of(const Tensor& tensor);

  const DeviceScope& scope_;
  std::vector<Tensor> temporaries_, written_in_place_;
  std::vector<std::pair<Tensor, Tensor>> deliveries_;  // to, from
};

}  // namespace awq
