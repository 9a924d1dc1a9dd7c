// Rounds x to FP8, a block to a token. The order of a sum is free, so each chunk's codes are stored in the
// order in which the weights come: byte b of word 4 h + t is the chunk's column
//
//   8 t + 2 b + h                    where a word of weights holds eight rows
//   16 h + 2 t + 8 (b % 2) + b / 2   otherwise
#include <algorithm>

#include "core/elements.cuh"
#include "core/launch.cuh"
#include "core/warp.cuh"
#include "matmul/matmul.h"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"

namespace awq {
namespace {

constexpr int kMostThreads = 512, kHalfChunk = kChunkDepth / 2;

#if __CUDA_ARCH__ == 900  // no other GPU multiplies by the codes
constexpr float kLargestCode = 448;
constexpr float kSmallestRange = 0x1p-100f;  // so that the reciprocal stays finite

// Magnitudes order as their bits do, with NaN last.
AWQ_DEVICE uint32_t larger_pairs(uint32_t largest, uint4 v) {
  constexpr uint32_t kMagnitudes = 0x7fff7fff;
  return __vmaxu2(__vmaxu2(largest, __vmaxu2(v.x & kMagnitudes, v.y & kMagnitudes)),
                  __vmaxu2(v.z & kMagnitudes, v.w & kMagnitudes));
}

AWQ_DEVICE uint32_t largest_in_block(uint32_t pair) {
  __shared__ uint32_t of_warps[kMostThreads / 32];
  const uint32_t own = max_over_lanes(max(pair >> 16, pair & 0xffff));
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  return max_over_lanes(lane_index() < blockDim.x / 32 ? of_warps[lane_index()] : 0);
}

// Eight columns of x, or of x[:, sources]. Past the end they are zeros.
AWQ_DEVICE uint4 load_octet(const TokenQuantization& q, const uint4* row, int octet) {
  const Gather& g = q.gather;
  if (8 * octet >= (g.sources ? g.width : g.k)) return {};
  if (!g.sources) return row[octet];
  const uint4 *sources = reinterpret_cast<const uint4*>(g.sources) + 2 * octet, low = sources[0],
              high = sources[1];
  const auto one = [&](unsigned source) {
    return source < g.k ? reinterpret_cast<const uint16_t*>(row)[source] : 0u;
  };
  return {one(low.x) | one(low.y) << 16, one(low.z) | one(low.w) << 16, one(high.x) | one(high.y) << 16,
          one(high.z) | one(high.w) << 16};
}
#endif

// If kStaged, the row waits in shared memory between the two passes.
template <class T, bool kStaged>
__global__ __launch_bounds__(kMostThreads) void quantize_tokens_kernel(const TokenQuantization q) {
#if __CUDA_ARCH__ == 900
  extern __shared__ uint4 staged[];
  const Gather& g = q.gather;
  const uint4* from = static_cast<const uint4*>(g.x) + blockIdx.x * (g.x_stride / 8);
  const uint4* row = kStaged ? staged : from;
  const int octets = ceil_div(g.k, 8), pitch = round_up(g.width, kStageDepth);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if constexpr (kStaged) {
    for (int i = threadIdx.x; i < octets; i += blockDim.x) ptx::copy_async(staged + i, from + i, true);
    ptx::wait_for_all_copies();
  }
  uint32_t pair = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < octets; i += blockDim.x) pair = larger_pairs(pair, row[i]);
  const float largest = Pair<T>::low(largest_in_block(pair)),
              range = largest < kSmallestRange ? kSmallestRange : largest;
  const float factor = kLargestCode / range;
  if (threadIdx.x == 0) q.scales[blockIdx.x] = range / kLargestCode;

  auto* codes = static_cast<uint4*>(g.out) + int64_t{blockIdx.x} * (pitch / kHalfChunk);
#pragma unroll 2
  for (int half = threadIdx.x; half < pitch / kHalfChunk; half += blockDim.x) {
    const Octet a = Octet::widen<T>(load_octet(q, row, 2 * half)),
                b = Octet::widen<T>(load_octet(q, row, 2 * half + 1));
    const auto word = [&](float b0, float b1, float b2, float b3) {
      return __nv_fp8x4_e4m3(float4{b0 * factor, b1 * factor, b2 * factor, b3 * factor}).__x;
    };
    if (q.has_words_along_k) {
      const auto every_other = [&](const float* v) { return word(v[0], v[2], v[4], v[6]); };
      uint2* to = reinterpret_cast<uint2*>(codes + half / 2 * 2) + half % 2;
      to[0] = {every_other(a.value), every_other(b.value)};
      to[2] = {every_other(a.value + 1), every_other(b.value + 1)};
    } else {
      const auto of_lane = [&](int t) {
        return word(a.value[2 * t], b.value[2 * t], a.value[2 * t + 1], b.value[2 * t + 1]);
      };
      codes[half] = {of_lane(0), of_lane(1), of_lane(2), of_lane(3)};
    }
  }
#endif
}

template <class T>
void launch_for(const TokenQuantization& q, const Device& device, Stream stream) {
  const int64_t row_bytes = round_up<int64_t>(q.gather.k, 8) * 2;
  // Few rows wait for their latency. With many, more of them in flight keep the memory busier.
  const int rows_per_sm = ceil_div(q.gather.m, device.sms), are_few = rows_per_sm <= 4;
  const int columns_each = are_few ? kHalfChunk : 2 * kHalfChunk;
  LaunchShape shape{dim3(q.gather.m),
                    std::min(kMostThreads, round_up(ceil_div(q.gather.width, columns_each), 32))};
  shape.uses_pdl = device.has_dependent_launch;
  if (row_bytes > device.shared_bytes_each(2))
    return launch<quantize_tokens_kernel<T, false>>(shape, device, stream, q);
  // Under PDL they would also pile up on the few idle SMs, if more fitted.
  shape.shared_bytes =
      std::max(int(row_bytes), are_few ? device.shared_bytes_each(rows_per_sm + 1) + 1024 : 0);
  launch<quantize_tokens_kernel<T, true>>(shape, device, stream, q);
}

}  // namespace

void launch_quantize_tokens(const TokenQuantization& quantization, const Device& device, Stream stream) {
  (quantization.dtype == DType::kFloat16 ? launch_for<Half> : launch_for<BFloat16>)(quantization, device,
                                                                                    stream);
}

}  // namespace awq
