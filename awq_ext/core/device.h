#pragma once

#include <array>

namespace awq {

inline constexpr int kMaxClusterSize = 8;  // the largest that CUDA guarantees

// What a plan may rely on: a card, seen through the code that this build holds for it.
struct Device {
  int index = 0;
  int arch = 0;  // of the code, not of the card: 80 when a Hopper card runs compute_80 PTX
  bool has_wgmma = false;
  int sms = 0;
  int shared_bytes_per_sm = 0;
  int shared_bytes_per_block = 0;
  int memory_gb_per_s = 0;
  // Clusters of each size that fit at one block per SM. A cluster cannot span two GPCs, so this is often
  // less than sms / size.
  std::array<int, kMaxClusterSize + 1> clusters{};

  bool has_clusters() const { return arch >= 90; }
  bool has_dependent_launch() const { return arch >= 90; }
};

// Makes the card current for this library's own copy of the CUDA runtime, and describes it.
// Throws if the build holds no code that the card can run.
const Device& activate_device(int index);

}  // namespace awq
