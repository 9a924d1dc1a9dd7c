// A stable counting sort in one launch. Each block places one run of the slots, after counting all of them
// for itself: that costs less than a second kernel, up to far more slots than a batch has.
#include <algorithm>

#include "core/launch.cuh"
#include "core/warp.cuh"
#include "ops/routing.h"
#include "ptx/dependent_launch.cuh"

namespace awq {
namespace {

constexpr int kThreads = 512;

// Negative for a slot without one.
template <class Id>
AWQ_DEVICE int expert_of(const Alignment& a, int slot, int end) {
  const Id id = slot < end ? static_cast<const Id*>(a.ids)[slot] : -1;
  return id >= 0 && id < a.experts ? int(id) : -1;
}

template <class Id>
AWQ_DEVICE void count_slots(const Alignment& a, int begin, int end, int* counts) {
  constexpr int kAtOnce = 8;
  for (int first = begin + threadIdx.x; first < end; first += kAtOnce * kThreads) {
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) experts[i] = expert_of<Id>(a, first + i * kThreads, end);
#pragma unroll
    for (const int expert : experts) {
      if (expert >= 0) atomicAdd(counts + expert, 1);
    }
  }
}

// Adds to each of `earlier` the place where its expert starts, and returns the end of the last.
AWQ_DEVICE int add_starts(const Alignment& a, int* earlier, const int* later) {
  __shared__ int of_warps[kThreads / 32];
  const int warp = warp_index();
  int end = 0;
  for (int first = 0; first < a.experts; first += kThreads) {
    const int expert = first + threadIdx.x;
    const int places = expert < a.experts ? round_up(earlier[expert] + later[expert], a.block_size) : 0;
    const int in_warp = running_sum(places);
    if (lane_index() == 31) of_warps[warp] = in_warp;
    __syncthreads();
    int start = end + in_warp - places;
#pragma unroll
    for (int other = 0; other < kThreads / 32; ++other) {
      if (other < warp) start += of_warps[other];
      end += of_warps[other];
    }
    if (expert < a.experts) {
      if (a.writes_padding && blockIdx.x == 0) {
        for (int i = earlier[expert] + later[expert]; i < places; ++i) a.sorted_slots[start + i] = a.slots;
      }
      earlier[expert] += start;
    }
    __syncthreads();
  }
  return end;
}

// Warps take their places in turns, which keeps each expert's slots in order.
template <class Id>
AWQ_DEVICE void place_slots(const Alignment& a, int begin, int end, int* next_places) {
  for (int first = begin; first < end; first += kThreads) {
    const int slot = first + threadIdx.x, expert = expert_of<Id>(a, slot, end);
    const unsigned peers = lanes_with_equal(expert);
    const int leader = __ffs(peers) - 1;
    int place = 0;
    for (int warp = 0; warp < kThreads / 32 && first + 32 * warp < end; ++warp) {
      if (threadIdx.x == 32 * warp + leader && expert >= 0) {
        place = next_places[expert];
        next_places[expert] = place + __popc(peers);
      }
      __syncthreads();
    }
    place = from_lane(place, leader) + __popc(peers & ((1u << lane_index()) - 1));
    if (expert < 0) continue;
    a.sorted_slots[place] = slot;
    if (place % a.block_size == 0) a.block_experts[place / a.block_size] = expert;
  }
}

template <class Id>
__global__ __launch_bounds__(kThreads) void align_slots_kernel(const Alignment a, int run) {
  extern __shared__ int counts[];
  int *earlier = counts, *later = counts + a.experts;  // than the start of this block's run
  ptx::let_next_kernel_start();
  for (int i = threadIdx.x; i < 2 * a.experts; i += kThreads) counts[i] = 0;
  __syncthreads();
  ptx::wait_for_previous_kernel();
  const int begin = blockIdx.x * run;
  count_slots<Id>(a, 0, begin, earlier);
  count_slots<Id>(a, begin, a.slots, later);
  __syncthreads();
  const int places = add_starts(a, earlier, later);
  if (blockIdx.x == 0 && threadIdx.x == 0) *a.count = places;
  place_slots<Id>(a, begin, min(begin + run, a.slots), earlier);
}

}  // namespace

void launch_align_slots(const Alignment& a, const Device& device, Stream stream) {
  const int slots = std::max(a.slots, 1), run = round_up(ceil_div(slots, device.sms), kThreads);
  LaunchShape shape{dim3(ceil_div(slots, run)), kThreads, 2 * a.experts * int(sizeof(int))};
  shape.uses_pdl = device.has_dependent_launch;
  if (a.ids_are_64_bit) return launch<align_slots_kernel<int64_t>>(shape, device, stream, a, run);
  launch<align_slots_kernel<int>>(shape, device, stream, a, run);
}

}  // namespace awq
