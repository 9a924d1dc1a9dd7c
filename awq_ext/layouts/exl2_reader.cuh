// The EXL2 layout without tensor cores. Eight rows of a stage are one pair from each of its four chunks.
#pragma once

#include "layouts/column_reader.cuh"
#include "layouts/exl2.h"

namespace awq {

template <class Scale>
class ColumnReader<Exl2, Scale> {
 public:
  AWQ_DEVICE ColumnReader(const Exl2& w, int octet) : w_(w), octet_(octet) {}

  AWQ_DEVICE const Exl2::Chunk* fetch(int top) const {
    return w_.chunks + top / kStageDepth * kChunksPerStage;
  }

  AWQ_DEVICE Octet decode(const Exl2::Chunk* stage, int top, int i) const {
    const Exl2::Chunk chunk = stage[i / 2];
    const int bit = Exl2::code_number(chunk.bits, top % kStageDepth / 8, i % 2) * chunk.bits;
    const EightWords low = words(chunk.first_row + bit / 32);
    const EightWords high = words(chunk.first_row + (bit + chunk.bits - 1) / 32);
    const uint32_t scales = w_.scales[int64_t{chunk.group} * (w_.n / 8) + octet_];
    Octet weights;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const uint32_t code = __funnelshift_r(low.word[j], high.word[j], bit) & ((1 << chunk.bits) - 1);
      const float root = small_integer(nibble(scales, j)) + 1;
      weights.value[j] = (biased(code) - biased(1 << (chunk.bits - 1))) * (root * root * chunk.scale_max);
    }
    return weights;
  }

 private:
  AWQ_DEVICE EightWords words(int row) const {
    const auto* from = reinterpret_cast<const uint4*>(w_.row(row)) + 2 * octet_;
    const uint4 both[] = {from[0], from[1]};
    return bit_cast<EightWords>(both);
  }

  const Exl2& w_;
  int octet_;
};

}  // namespace awq
