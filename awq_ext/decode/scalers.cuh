// Each multiplies a pair of centred codes by one scale, and rounds the exact product once. The codes come
// divided by a power of two, kFactor, which the scale takes up.
#pragma once

#include "decode/codes.cuh"

namespace awq {

// For a scale of the weights' own type.
template <class T>
struct PlainScaler {
  uint32_t scale;

  template <int kFactor>
  static AWQ_DEVICE PlainScaler from(uint32_t scale_twice) {
    if constexpr (kFactor == 1) return {scale_twice};
    return {Pair<T>::mul(scale_twice, Pair<T>::round(kFactor, kFactor))};
  }
  AWQ_DEVICE uint32_t operator()(uint32_t codes) const { return Pair<T>::mul(codes, scale); }
};

// For a scale with more bits than T holds, but few enough that the rest times a code fits T exactly.
template <class T>
struct SplitScaler {
  uint32_t head, tail;

  static AWQ_DEVICE SplitScaler from(float scale) {
    const uint32_t head = Pair<T>::round(scale, scale);
    const float rest = scale - Pair<T>::high(head);
    return {head, Pair<T>::round(rest, rest)};
  }
  // An fp16 scale has three bits more than bf16.
  template <int kFactor>
  static AWQ_DEVICE SplitScaler from(uint32_t half_twice) {
    return from(Pair<Half>::low(half_twice) * kFactor);
  }
  AWQ_DEVICE uint32_t operator()(uint32_t codes) const {
    return Pair<T>::fma(codes, head, Pair<T>::mul(codes, tail));
  }
};

// For any scale, through fp32.
template <class T>
struct WideScaler {
  float scale;

  static AWQ_DEVICE WideScaler from(float scale) { return {scale}; }
  AWQ_DEVICE uint32_t operator()(uint32_t codes) const {
    return Pair<T>::round(Pair<T>::low(codes) * scale, Pair<T>::high(codes) * scale);
  }
};

template <class T, class Scale>
using Scaler = std::conditional_t<std::is_same_v<T, Scale>, PlainScaler<T>, SplitScaler<T>>;

}  // namespace awq
