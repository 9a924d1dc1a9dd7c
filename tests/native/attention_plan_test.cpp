// Holds attention's plans, on a model of each GPU, to that GPU's limits.
#include <cstdio>
#include <cstdlib>

#include "attention/attention.h"
#include "gpus.h"

using namespace awq;

#define EXPECT(condition)                                                                          \
  if (!(condition)) {                                                                              \
    std::printf("line %d: %s on sm_%d, B=%d D=%d T=%d\n", __LINE__, #condition, gpu.arch, a.batch, \
                a.head_size, a.capacity);                                                          \
    std::exit(1);                                                                                  \
  }

namespace {

void check(const Attention& a, const Device& gpu) {
  const AttentionPlan plan = plan_attention(a, gpu);
  const bool lacks_mma =
      gpu.arch == 0 || a.dtype == DType::kFloat32 || (a.dtype == DType::kBFloat16 && gpu.arch == 75);
  EXPECT(plan.uses_tensor_cores == (!lacks_mma && a.head_size % 16 == 0));
  EXPECT(plan.padded_head_size >= (plan.uses_tensor_cores ? a.head_size : kMaxHeadSize));
  EXPECT(plan.warps >= kFewestWarps && plan.warps <= kMostWarps);
  EXPECT(plan.record_bytes() + kMostTokenBytes <= gpu.shared_bytes_per_block);
  EXPECT(plan.splits >= 1 && plan.splits <= 128);
  if (a.capacity <= 128) EXPECT(plan.workspace_floats(a) == 0);
  if (a.capacity >= 8192) EXPECT(2 * a.batch * a.kv_heads * plan.splits >= gpu.sms);  // it is not left idle
  if (a.capacity == 8192 && a.batch == 1000 && !a.lengths) EXPECT(plan.splits == 1);

  for (const int window : {5, 1 << 30}) {
    const AttentionPlan ring = plan_attention(a, Ring{nullptr, nullptr, window}, gpu);
    EXPECT(ring.warps >= kFewestWarps && ring.record_bytes() + kMostTokenBytes <= gpu.shared_bytes_per_block);
    if (ring.merges_in_cluster)
      EXPECT(gpu.has_clusters && ring.splits > 1 && kHeadsPerBlock % ring.splits == 0);
    if (window == 5) EXPECT(ring.splits == 1);
    if (a.batch == 1 && a.capacity == 1000 && window > 5)
      EXPECT(ring.merges_in_cluster == (gpu.clusters[1][2] > 0));
  }

  Attention unaligned = a;
  unaligned.values.position_stride += 4;
  EXPECT(!plan_attention(unaligned, gpu).uses_tensor_cores);
}

}  // namespace

int main() {
  const int some_lengths[1] = {};
  int problems = 0;
  for (const Device& gpu : kGpus) {
    for (const int batch : {1, 3, 9, 17, 64, 1000}) {
      for (const int head_size : {32, 40, 80, 128, 256}) {
        for (const int capacity : {0, 1, 128, 1000, 8192, 1 << 30}) {
          for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
            for (const DType stored : {dtype, DType::kE5m2}) {
              for (const int* lengths : {some_lengths, static_cast<const int*>(nullptr)}) {
                const CacheLayout cache{nullptr, 0, 0, head_size, 16 / element_bytes(stored)};
                check({batch, 1, 32, 8, head_size, capacity, dtype, stored, {}, cache, cache, lengths}, gpu);
                ++problems;
              }
            }
          }
        }
      }
    }
  }
  std::printf("%d problems planned\n", problems);
}
