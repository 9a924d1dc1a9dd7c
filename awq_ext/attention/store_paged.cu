// A thread copies one vector of a key, and the same of its value.
#include "attention/paged.h"
#include "core/launch.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"

namespace awq {
namespace {

constexpr int kThreads = 128, kWidth = 8;

__global__ __launch_bounds__(kThreads) void store_paged_kernel(const __grid_constant__ PagedStore s) {
  ptx::let_next_kernel_start();
  const unsigned vectors = s.head_size / kWidth, index = blockIdx.x * kThreads + threadIdx.x;
  const int element = index % vectors * kWidth, head = index / vectors % s.heads;
  const int token = index / vectors / s.heads;
  if (token < s.tokens && element == 0) ptx::prefetch_to_l2(s.slots + token);
  ptx::wait_for_previous_kernel();
  if (token >= s.tokens) return;
  const auto load = [&](const HeadRows& rows) {
    return *reinterpret_cast<const uint4*>(rows.at<uint16_t>(token, 0, head) + element);
  };
  const uint4 key = load(s.key), value = load(s.value);
  const int64_t slot = s.slots[token], page = slot >> s.page_bits, position = slot & ((1 << s.page_bits) - 1);
  const auto place = [&](const CacheLayout& cache) {
    const int64_t row =
        page * cache.page_stride + head * cache.head_stride + position * cache.position_stride;
    return reinterpret_cast<uint4*>(static_cast<uint16_t*>(cache.data) + row + element);
  };
  if (page >= 0 && page < s.pages) *place(s.keys) = key, *place(s.values) = value;
}

}  // namespace

void launch_store_paged(const PagedStore& s, const Device& device, Stream stream) {
  LaunchShape shape{dim3(ceil_div(s.tokens * s.heads * (s.head_size / kWidth), kThreads)), kThreads};
  shape.uses_pdl = device.has_dependent_launch;
  shape.carveout = attention_carveout(device);  // so that attention's blocks can start beside these
  launch<store_paged_kernel>(shape, device, stream, s);
}

}  // namespace awq
