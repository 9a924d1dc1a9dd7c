#pragma once

#include "cuda_fp16.h"

using __nv_bfloat16 = SmallFloat<7>;
using __nv_bfloat162 = SmallPair<__nv_bfloat16>;

inline float __bfloat162float(__nv_bfloat16 a) { return a.value(); }
inline __nv_bfloat16 __float2bfloat16_rn(float a) { return __nv_bfloat16::round(a); }
inline __nv_bfloat162 __floats2bfloat162_rn(float a, float b) {
  return {__float2bfloat16_rn(a), __float2bfloat16_rn(b)};
}
