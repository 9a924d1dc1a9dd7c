#include "bindings/overlap.h"

#include <algorithm>
#include <vector>

namespace awq {
namespace {

// Slices of a dense tensor take a few steps an axis. Strides that take more than this count as overlapping.
constexpr int kMostSteps = 10'000;

struct Span {
  uintptr_t begin, end;
};

Span span_of(const Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  const Sizes sizes = tensor.sizes(), strides = tensor.strides();
  int64_t elements = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) elements += (sizes[axis] - 1) * strides[axis];
  const auto begin = reinterpret_cast<uintptr_t>(tensor.data_ptr());
  return {begin, begin + elements * tensor.element_size()};
}

// `stride` times any integer from `least` to `most`.
struct Term {
  int64_t stride, least, most;
};
using Terms = std::vector<Term>;

int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

// The terms have distinct, falling strides.
bool search(int64_t rest, Terms::const_iterator term, Terms::const_iterator end, int& steps) {
  if (term == end) return rest == 0;
  int64_t low = 0, high = 0;
  for (auto smaller = term + 1; smaller != end; ++smaller) {
    low += smaller->stride * smaller->least;
    high += smaller->stride * smaller->most;
  }
  const int64_t last = std::min(term->most, floor_div(rest - low, term->stride));
  for (int64_t count = std::max(term->least, -floor_div(high - rest, term->stride)); count <= last; ++count) {
    if (++steps > kMostSteps || search(rest - count * term->stride, term + 1, end, steps)) return true;
  }
  return false;
}

bool can_sum_to(int64_t target, Terms terms) {
  std::sort(terms.begin(), terms.end(), [](const Term& a, const Term& b) { return a.stride > b.stride; });
  Terms merged;
  for (const Term& term : terms) {
    if (term.stride == 0) break;
    if (merged.empty() || merged.back().stride != term.stride) merged.push_back({term.stride, 0, 0});
    merged.back().least += term.least;
    merged.back().most += term.most;
  }
  int steps = 0;
  return search(target, merged.begin(), merged.end(), steps);
}

// The byte offsets along each axis that has several elements.
Terms axes_of(const Tensor& tensor) {
  const Sizes sizes = tensor.sizes(), strides = tensor.strides();
  const int64_t bytes = tensor.element_size();
  Terms axes;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] > 1) axes.push_back({strides[axis] * bytes, 0, sizes[axis] - 1});
  }
  return axes;
}

}  // namespace

bool may_overlap(const Tensor& a, const Tensor& b) {
  const Span first = span_of(a), second = span_of(b);
  return first.begin < second.end && second.begin < first.end;
}

bool overlap(const Tensor& a, const Tensor& b) {
  if (!may_overlap(a, b)) return false;
  Terms terms = axes_of(a);
  for (const Term& axis : axes_of(b)) terms.push_back({axis.stride, -axis.most, 0});
  terms.push_back({1, 1 - int64_t(b.element_size()), int64_t(a.element_size()) - 1});
  return can_sum_to(static_cast<const char*>(b.data_ptr()) - static_cast<const char*>(a.data_ptr()), terms);
}

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.is_contiguous()) return false;
  const Terms axes = axes_of(tensor);
  // Two different indices first differ on some axis.
  for (auto first = axes.begin(); first != axes.end(); ++first) {
    Terms terms = {{first->stride, 1, first->most}};
    for (auto later = first + 1; later != axes.end(); ++later)
      terms.push_back({later->stride, -later->most, later->most});
    if (can_sum_to(0, terms)) return true;
  }
  return false;
}

}  // namespace awq
