// What a layout gives the portable kernels: one thread's walk down eight neighbouring columns, an *octet*,
// kReaderRows rows at a time.
#pragma once

#include "core/numeric.cuh"

namespace awq {

inline constexpr int kReaderRows = 8;

struct EightWords {
  uint32_t word[8];
};

// A weight is code * scale + offset if the layout kHasOffsets, and otherwise (code - zero) * scale. Zeros are
// `biased`.
struct OctetGroup {
  Octet scales, zeros, offsets;
};

// A 4-bit layout's plain form. Columns past n may hold anything.
//
//   fetch(w, top, octet)             the EightWords of rows top to top + 7
//   code(block, row, column)         one of its codes
//   load_group<Scale>(w, group, octet)
template <class Layout>
struct NibbleColumns;

// 2^23 + value, which avoids the slow integer-to-float unit.
AWQ_DEVICE float biased(uint32_t value) { return __uint_as_float(0x4b000000 | value); }
AWQ_DEVICE float small_integer(uint32_t value) { return biased(value) - biased(0); }

AWQ_DEVICE uint32_t nibble(uint32_t word, int index) { return word >> 4 * index & 0xf; }

// `fetch` only loads, so that the loads are in flight together.
template <class Layout, class Scale>
class ColumnReader {
 public:
  AWQ_DEVICE ColumnReader(const Layout& w, int octet) : w_(w), octet_(octet) {}

  AWQ_DEVICE EightWords fetch(int top) const { return Columns::fetch(w_, top, octet_); }

  // Row top + i. A 5-bit integer times a 16-bit float fits fp32. Rows must come in increasing order.
  AWQ_DEVICE Octet decode(const EightWords& block, int top, int i) {
    if (top + i >= group_end_) enter_group((top + i) / w_.group_size);
    Octet weights;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float centred =
          biased(Columns::code(block, i, j)) - (Columns::kHasOffsets ? biased(0) : group_.zeros.value[j]);
      weights.value[j] = Columns::kHasOffsets ? fmaf(centred, group_.scales.value[j], group_.offsets.value[j])
                                              : centred * group_.scales.value[j];
    }
    return weights;
  }

 private:
  using Columns = NibbleColumns<Layout>;

  AWQ_DEVICE void enter_group(int group) {
    group_ = Columns::template load_group<Scale>(w_, group, octet_);
    group_end_ = (group + 1) * w_.group_size;
  }

  const Layout& w_;
  int octet_, group_end_ = 0;
  OctetGroup group_;
};

}  // namespace awq
