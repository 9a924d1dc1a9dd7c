// Models of a T4, A100, RTX 3090, RTX 4090, H100, B200, RTX 5090, MI300X and RX 7900 XTX. NVIDIA's limits are
// those that CCCL's cuda::arch_traits gives.
#pragma once

#include <algorithm>

#include "core/device.h"

inline awq::Device make_card(int arch, int sms, int kib_per_sm, int kib_per_block, int gb_per_s) {
  awq::Device card{
      0, arch, arch == 90, arch >= 90, arch >= 90, sms, kib_per_sm * 1024, kib_per_block * 1024, gb_per_s};
  for (int blocks = 1; card.has_clusters && blocks <= awq::kMaxBlocksPerSm; ++blocks) {
    for (int size = 1; size <= awq::kMaxClusterSize; ++size)
      card.clusters[blocks][size] = sms / 16 * (16 * blocks / size);
  }
  return card;
}

// A slice of an H100 on which the queries for clusters of more than `largest` blocks fail.
inline awq::Device make_mig_slice(int largest) {
  awq::Device card = make_card(90, 16, 228, 227, 419);
  for (auto& counts : card.clusters) std::fill(counts.begin() + largest + 1, counts.end(), 0);
  return card;
}

inline const awq::Device kCards[] = {make_card(75, 40, 64, 64, 320),
                                     make_card(80, 108, 164, 163, 2039),
                                     make_card(86, 82, 100, 99, 936),
                                     make_card(89, 128, 100, 99, 1008),
                                     make_card(90, 132, 228, 227, 3352),
                                     make_card(100, 148, 228, 227, 7680),
                                     make_card(120, 170, 100, 99, 1792),
                                     make_card(0, 304, 64, 64, 5300),
                                     make_card(0, 48, 64, 64, 960),
                                     make_mig_slice(2),
                                     make_mig_slice(0)};
