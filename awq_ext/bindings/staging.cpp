#include "bindings/staging.h"

#include <random>

#include <algorithm>

#include "bindings/overlap.h"

namespace awq {

std::optional<int64_t> merged_stride(const Tensor& tensor, int begin, int end) {
  const Sizes sizes = tensor.sizes(), strides = tensor.strides();
  int64_t stride = 0, steps = 1;
  for (int axis = end - 1; axis >= begin; --axis) {
    if (sizes[axis] <= 1) continue;
    if (steps == 1) stride = strides[axis];
    if (strides[axis] != stride * steps) return {};
    steps *= sizes[axis];
  }
  return stride;
}

uint64_t new_stamp() {
  thread_local std::mt19937_64 draw(std::random_device{}());
  return draw() | 1;  // a cleared flag is 0
}

Tensor Staging::output(const Tensor& tensor, bool is_usable) {
  if (is_usable) return written_in_place_.emplace_back(tensor);
  return deliveries_.emplace_back(tensor, copy_of(tensor)).second;
}

Tensor Staging::input(const Tensor& tensor, bool is_usable) {
  const auto overlaps = [&](const Tensor& written) { return may_overlap(tensor, written); };
  return is_usable && std::none_of(written_in_place_.begin(), written_in_place_.end(), overlaps)
             ? tensor
             : copy_of(tensor);
}

void* Staging::blank_rows(const Tensor& matrix, int64_t width) {
  Tensor rows = scope_.empty({matrix.size(0), width}, matrix.scalar_type());
  return deliveries_.emplace_back(matrix, torch::stable::narrow(rows, 1, 0, matrix.size(1)))
      .second.data_ptr();
}

const void* Staging::padded(const Tensor& tensor, int64_t width) {
  const int last = int(tensor.dim()) - 1;
  if (tensor.size(last) == width) return aligned(tensor);
  std::vector<int64_t> sizes = tensor.sizes().vec();
  sizes.back() = width;
  Tensor& wide = temporaries_.emplace_back(scope_.empty(sizes, tensor.scalar_type()));
  torch::stable::zero_(wide);
  Tensor own = torch::stable::narrow(wide, last, 0, tensor.size(last));
  return torch::stable::copy_(own, tensor).data_ptr();
}

void Staging::deliver() {
  for (auto& [to, from] : deliveries_) torch::stable::copy_(to, from);
}

Tensor Staging::copy_of(const Tensor& tensor) {
  Tensor copy = scope_.empty(tensor.sizes(), tensor.scalar_type());
  return temporaries_.emplace_back(torch::stable::copy_(copy, tensor));
}

}  // namespace awq
