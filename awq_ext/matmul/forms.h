// The three forms of a matmul. Two wrap a layout, and add what their kernels are given besides.
#pragma once

#include "matmul/experts.h"

namespace awq {

enum class Form { kDense, kGrouped, kFp8Activations };

constexpr int bytes_of_x(Form form) { return form == Form::kFp8Activations ? 1 : 2; }

// The base describes the first expert, and the others follow it in memory.
template <class Layout>
struct Experts : Layout {
  Routing routing;
};

// x holds FP8 codes, as matmul/quantize.cu writes them.
template <class Layout>
struct Fp8Activations : Layout {
  const float* token_scales;
};

template <class Layout>
struct FormTraits {
  using Matrix = Layout;
  static constexpr Form kForm = Form::kDense;
};

template <class Layout>
struct FormTraits<Experts<Layout>> {
  using Matrix = Layout;
  static constexpr Form kForm = Form::kGrouped;
};

template <class Layout>
struct FormTraits<Fp8Activations<Layout>> {
  using Matrix = Layout;
  static constexpr Form kForm = Form::kFp8Activations;
};

}  // namespace awq
