#pragma once

#include <array>

#include "core/common.h"

namespace awq {

inline constexpr int kMaxClusterSize = 8;  // the largest that CUDA guarantees
inline constexpr int kMaxBlocksPerSm = 3;

// What a plan may rely on: a GPU, seen through the code that this build holds for it.
struct Device {
  int index = 0;
  int arch = 0;  // of the code, not of the GPU: 80 when a Hopper GPU runs compute_80 PTX; 0 under HIP
  bool has_wgmma = false;
  bool has_clusters = false;
  bool has_dependent_launch = false;
  int sms = 0;
  int shared_bytes_per_sm = 0;
  int shared_bytes_per_block = 0;
  int memory_gb_per_s = 0;
  // clusters[b][s] clusters of s blocks fit at once with b blocks on each SM. A cluster cannot span two
  // GPCs, so this is often less than b * sms / s.
  std::array<std::array<int, kMaxClusterSize + 1>, kMaxBlocksPerSm + 1> clusters{};
  bool has_older_tiles = true;  // see Tile::is_for_older_gpus

  bool has_mma(DType dtype) const { return arch >= (dtype == DType::kBFloat16 ? 80 : 75); }

  // The most that each of so many blocks on one SM can have.
  int shared_bytes_each(int blocks) const {
    const int reserved = shared_bytes_per_sm - shared_bytes_per_block;
    return (shared_bytes_per_sm / blocks - reserved) / 1024 * 1024;
  }
};

// Of the GPU itself: 86 for 8.6.
int compute_capability(int index);

// Makes the GPU current for this library's own copy of the CUDA runtime, and describes it.
// Throws if the build holds no code that the GPU can run.
const Device& activate_device(int index);

}  // namespace awq
