// What the CPU's ops share: tensors by their addresses, and torch's threads.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <functional>

namespace awq::cpu {

enum class Float { kHalf, kBFloat16, kSingle };

// A tensor of up to four axes, with any strides, of which the first are 0 if it has fewer. Its data is null
// if it is absent.
struct View {
  void* data;
  Float type;
  int64_t strides[4];

  int64_t step() const { return strides[3]; }

  // Calls `body` with the start of a row, as a pointer of its type.
  template <class Body>
  void visit(int64_t first, int64_t second, int64_t row, Body body) const {
    const int64_t offset = first * strides[0] + second * strides[1] + row * strides[2];
    if (type == Float::kHalf) return body(static_cast<torch::headeronly::Half*>(data) + offset);
    if (type == Float::kBFloat16) return body(static_cast<torch::headeronly::BFloat16*>(data) + offset);
    body(static_cast<float*>(data) + offset);
  }

  void read(int64_t first, int64_t second, int64_t row, int64_t count, float* values) const {
    visit(first, second, row, [&, step = step()](auto* own) {
      for (int64_t index = 0; index < count; ++index) values[index] = own[index * step];
    });
  }

  void write(int64_t first, int64_t second, int64_t row, int64_t count, const float* values) const {
    visit(first, second, row, [&, step = step()](auto* own) {
      for (int64_t index = 0; index < count; ++index) own[index * step] = values[index];
    });
  }
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// About the elements whose copying costs as much as waking a thread.
inline constexpr int64_t kElementsGrain = 1 << 14;

// The module defines this, on torch's threads. Ranges that are shorter than `grain` are not worth a thread.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t begin, int64_t end)>& body);

}  // namespace awq::cpu
