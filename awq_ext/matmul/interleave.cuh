// x for the layouts whose words hold eight consecutive rows. A thread that masks such a word gets rows i and
// i + 4, where tensor cores expect neighbours. While tokens are few, moving x is less work than picking
// bytes from the weights: within each chunk, row 8 * t + 4 * h + i goes to 8 * i + 2 * t + h.
#pragma once

#include "matmul/stage.cuh"
#include "ptx/mma.cuh"

namespace awq {

// From vector lane % 4 of a token's chunk to that lane's B-operand registers.
AWQ_DEVICE void interleave(uint32_t (&operand)[4], uint4 v) {
  operand[0] = __byte_perm(v.x, v.z, 0x5410), operand[1] = __byte_perm(v.x, v.z, 0x7632);
  operand[2] = __byte_perm(v.y, v.w, 0x5410), operand[3] = __byte_perm(v.y, v.w, 0x7632);
}

// For wgmma, which reads x from shared memory. Each of kWarps warps takes every so many blocks of a panel's
// eight tokens.
template <int kWarps, class C>
AWQ_DEVICE void interleave_in_place(Stage<C>& stage, int warp, int lane) {
  constexpr int kBlocks = C::kPanels * C::kTokens / 8;
  auto* blocks = reinterpret_cast<uint4(*)[8][8]>(stage.x);
  const int from = spread(lane / 4), to = spread(lane);
#pragma unroll 1
  for (int i = warp; i < kBlocks; i += kWarps) {
    auto& block = blocks[i];
    const uint4 chunks[] = {block[from][swizzle<8>(from, lane % 4)],
                            block[from][swizzle<8>(from, 4 + lane % 4)]};
    __syncwarp();
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      uint32_t operand[4];
      interleave(operand, chunks[chunk]);
      ptx::store_matrices(&block[to][swizzle<8>(to, 4 * chunk + lane / 8)], operand);
    }
  }
}

}  // namespace awq
