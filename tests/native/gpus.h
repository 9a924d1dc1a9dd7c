// Models of a T4, A100, RTX 3090, RTX 4090, H100, B200, RTX 5090, MI300X and RX 7900 XTX. NVIDIA's limits are
// those that CCCL's cuda::arch_traits gives.
#pragma once

#include <algorithm>

#include "core/device.h"

inline awq::Device make_gpu(int arch, int sms, int kib_per_sm, int kib_per_block, int gb_per_s) {
  awq::Device gpu{
      0, arch, arch == 90, arch >= 90, arch >= 90, sms, kib_per_sm * 1024, kib_per_block * 1024, gb_per_s};
  for (int blocks = 1; gpu.has_clusters && blocks <= awq::kMaxBlocksPerSm; ++blocks) {
    for (int size = 1; size <= awq::kMaxClusterSize; ++size)
      gpu.clusters[blocks][size] = sms / 16 * (16 * blocks / size);
  }
  return gpu;
}

// A slice of an H100 on which the queries for clusters of more than `largest` blocks fail.
inline awq::Device make_mig_slice(int largest) {
  awq::Device gpu = make_gpu(90, 16, 228, 227, 419);
  gpu.has_older_tiles = false;  // as in a user's build
  for (auto& counts : gpu.clusters) std::fill(counts.begin() + largest + 1, counts.end(), 0);
  return gpu;
}

inline const awq::Device kGpus[] = {make_gpu(75, 40, 64, 64, 320),
                                    make_gpu(80, 108, 164, 163, 2039),
                                    make_gpu(86, 82, 100, 99, 936),
                                    make_gpu(89, 128, 100, 99, 1008),
                                    make_gpu(90, 132, 228, 227, 3352),
                                    make_gpu(100, 148, 228, 227, 7680),
                                    make_gpu(120, 170, 100, 99, 1792),
                                    make_gpu(0, 304, 64, 64, 5300),
                                    make_gpu(0, 48, 64, 64, 960),
                                    make_mig_slice(2),
                                    make_mig_slice(0)};
