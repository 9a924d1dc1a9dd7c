// A loop whose counter is a compile-time constant in the body.
#pragma once

#include <utility>

#include "core/common.h"

namespace awq {

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
  AWQ_HOST_DEVICE constexpr operator int() const { return kValue; }
};

template <class Body, int... kValues>
AWQ_DEVICE void unroll(Body& body, std::integer_sequence<int, kValues...>) {
  (body(Constant<kValues>{}), ...);
}

template <int kCount, class Body>
AWQ_DEVICE void unroll(Body body) {
  unroll(body, std::make_integer_sequence<int, kCount>{});
}

}  // namespace awq
