// Attention's two passes over the keys and values of one head.
#pragma once

#include "cpu/kernels.h"
#include "cpu/vectors.h"

namespace awq::cpu {
namespace {

void score(const Context& keys, const float* query, float* scores) {
  for (int64_t position = 0; position < keys.count; ++position) {
    const uint16_t* key = keys.first + position * keys.stride;
    Floats products{};
    for (int64_t index = 0; index < keys.size; index += kLanes)
      products += load<Floats>(query + index) * load_16_bits(key + index, keys.is_bfloat16);
    scores[position] = sum_of_lanes(products);
  }
}

void mix(const Context& values, const float* weights, float* sums) {
  constexpr int kRun = 32;  // positions, whose values stay in the cache for each part of the head
  for (int64_t first = 0; first < values.count; first += kRun) {
    const int64_t end = least(first + kRun, values.count);
    for (int64_t index = 0; index < values.size; index += kLanes) {
      Floats total{};
      for (int64_t position = first; position < end; ++position)
        total += weights[position] *
                 load_16_bits(values.first + position * values.stride + index, values.is_bfloat16);
      store(sums + index, load<Floats>(sums + index) + total);
    }
  }
}

}  // namespace
}  // namespace awq::cpu
