// Declared only. The host fills a tile by the copies of the mma loop.
#pragma once

#include "core/tensor_map.cuh"

namespace awq::ptx {

struct Barrier {
  void arrive_expecting(int);
};
void copy_tile(auto&&...);
void copy_bytes(auto&&...);
void prefetch_to_l2(const void*, int);
void prefetch_tile(auto&&...);
void prefetch_map(const CUtensorMap&);
uint64_t cache_policy(bool);
bool elect_one();

}  // namespace awq::ptx
