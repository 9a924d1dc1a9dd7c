// The 16-bit floats. Arithmetic is done in a wide type, and rounded once as the hardware's is.
#pragma once

#include "cuda_runtime.h"

template <int kMantissa>
struct SmallFloat {
  static constexpr int kInfinity = 0x7fff >> kMantissa << kMantissa, kBias = kInfinity >> kMantissa >> 1;
  uint16_t bits;

  static SmallFloat round(long double value) {
    const uint16_t sign = std::signbit(value) << 15;
    if (!std::isfinite(value)) return {uint16_t(sign | kInfinity | std::isnan(value))};
    const int exponent = value == 0 ? 1 - kBias : std::max(std::ilogb(value), 1 - kBias);
    const long steps = std::lrint(std::ldexp(std::fabs(value), kMantissa - exponent));
    return {uint16_t(sign | std::min<long>(kInfinity, steps + (long{exponent + kBias - 1} << kMantissa)))};
  }

  long double value() const {
    const int magnitude = bits & 0x7fff, field = std::max(magnitude >> kMantissa, 1);
    const long double size =
        magnitude >= kInfinity
            ? (magnitude == kInfinity ? INFINITY : NAN)
            : std::ldexp(1.0L * (magnitude - ((field - 1) << kMantissa)), field - kBias - kMantissa);
    return bits >> 15 ? -size : size;
  }
};

template <class T>
struct SmallPair {
  T low, high;
};

template <class Operation, class T, class... Others>
SmallPair<T> by_halves(Operation operation, SmallPair<T> first, Others... others) {
  return {T::round(operation(first.low.value(), others.low.value()...)),
          T::round(operation(first.high.value(), others.high.value()...))};
}

using __half = SmallFloat<10>;
using __half2 = SmallPair<__half>;

inline float __half2float(__half a) { return a.value(); }
inline __half2 __floats2half2_rn(float a, float b) { return {__half::round(a), __half::round(b)}; }
inline __half2 __low2half2(__half2 a) { return {a.low, a.low}; }
inline __half2 __high2half2(__half2 a) { return {a.high, a.high}; }
float __low2float(auto a) { return a.low.value(); }
float __high2float(auto a) { return a.high.value(); }
auto __hsub2(auto a, auto b) { return by_halves(std::minus(), a, b); }
auto __hmul2(auto a, auto b) { return by_halves(std::multiplies(), a, b); }
auto __habs2(auto a) { return by_halves(fabsl, a); }
auto __hmax2(auto a, auto b) { return by_halves(fmaxl, a, b); }
auto __hfma2(auto a, auto b, auto c) {
  return by_halves([](auto x, auto y, auto z) { return x * y + z; }, a, b, c);
}
