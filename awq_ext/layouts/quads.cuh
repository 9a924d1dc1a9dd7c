// The layouts that pack along K give each thread a *quad*: four neighbouring columns, in slot order.
#pragma once

#include "layouts/weight_tile.cuh"

namespace awq {

struct QuadCursor : PlainCursor {
  int quad;  // within the block's tile

  AWQ_DEVICE QuadCursor(void* memory, int warp, int lane)
      : PlainCursor(memory, warp, lane), quad(kept(quad_of(lane / 4), lane)) {}

  AWQ_DEVICE int quad_of(int operand_row) const { return 8 * warp + spread(operand_row); }

  // From a row with a 16-bit value, or a nibble, for each column.
  AWQ_DEVICE uint2 values(const uint4* row) const { return reinterpret_cast<const uint2*>(row)[quad]; }
  AWQ_DEVICE uint32_t nibbles(const uint32_t* row) const {
    return reinterpret_cast<const uint16_t*>(row)[quad];
  }
};

AWQ_DEVICE SlotPairs each_twice(uint2 v) {
  const auto low = [](uint32_t word) { return bit_cast<uint32_t>(__low2half2(bit_cast<__half2>(word))); };
  const auto high = [](uint32_t word) { return bit_cast<uint32_t>(__high2half2(bit_cast<__half2>(word))); };
  return {{low(v.x), high(v.x), low(v.y), high(v.y)}};
}

struct QuadColumns {
  // Turns sums[slot][token parity] for eight tokens into whole octets; see octet_token and octet_column.
  static AWQ_DEVICE Octet gather(const float (&sums)[kSlots][2], int lane) {
    const bool odd = lane & 8;
    Octet octet;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const float theirs = __shfl_xor_sync(kAllLanes, odd ? sums[slot][0] : sums[slot][1], 8);
      octet.value[slot] = odd ? theirs : sums[slot][0];
      octet.value[kSlots + slot] = odd ? sums[slot][1] : theirs;
    }
    return octet;
  }

  static AWQ_DEVICE int octet_token(int lane) { return lane % 4 * 2 + lane / 8 % 2; }
  static AWQ_DEVICE int octet_column(int lane) { return spread(lane / 4) / 2 * 8; }
};

}  // namespace awq
