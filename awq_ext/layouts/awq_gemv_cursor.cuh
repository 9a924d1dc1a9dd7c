// The AWQ GEMV layout's scales and zero points. A stage needs only a few bytes from each column's row of
// them, and copying those would move as many sectors as the codes do. So each warp keeps a *window* of eight
// groups of its own columns, turned to lie by group, while the next is on its way. No stage touches two
// windows.
#pragma once

#include "layouts/awq_gemv.h"
#include "layouts/quads.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"

namespace awq {

class AwqGemvCursor : public QuadCursor {
 public:
  // Of one group and quad.
  struct alignas(16) Parameters {
    uint2 scales;
    uint32_t zeros;  // as NibbleDecoder takes them
  };

  AWQ_DEVICE AwqGemvCursor(void* memory, int warp, int lane)
      : QuadCursor(memory, warp, lane),
        windows_(static_cast<Window*>(memory)),
        own_(kept(warp * sizeof(Window) + lane / 4 * sizeof(Parameters), lane)) {}

  AWQ_DEVICE void start(const AwqGemv& w, int column, int group) {
    column_ = column + warp * kWarpColumns;
    const int64_t at = index(w, group / 8);
    ptx::prefetch_to_l2(static_cast<const uint4*>(w.scales) + at);
    ptx::prefetch_to_l2(w.zeros + at);
    ptx::wait_for_previous_kernel();
    fetch(w, group / 8);
  }

  AWQ_DEVICE int refill(const AwqGemv& w, int group, int end) {
    const int next = (group >> 3) + 1, stop = next * (w.group_size / (kStageDepth / 8));
    turn(w.groups - (group & ~7));
    if (stop < end) fetch(w, next);
    return min(stop, end);
  }

  AWQ_DEVICE void move_to(int group) { group_ = group & 7; }

  AWQ_DEVICE const Parameters& at(int offset) const {
    return at_byte<Parameters>(windows_->turned[group_ + offset], own_);
  }

 private:
  // Quads are in the order of the lanes that own them.
  struct Window {
    Parameters turned[8][8];
    uint4 scales[kSlots][8];
    uint4 zeros[8];
  };
  static_assert(sizeof(Window) == group_cursor_bytes(Format::kAwqGemv, kWarpColumns));

  // A lane fetches slot lane % 4 of its quad. Columns past the last repeat it.
  AWQ_DEVICE int64_t index(const AwqGemv& w, int window) const {
    return int64_t{min(column_ + 4 * spread(lane / 4) + lane % 4, w.n - 1)} * (w.padded_groups >> 3) + window;
  }

  AWQ_DEVICE void fetch(const AwqGemv& w, int window) const {
    Window& to = windows_[warp];
    const int64_t at = index(w, window);
    ptx::copy_async(&to.scales[lane % 4][lane / 4], static_cast<const uint4*>(w.scales) + at, true);
    ptx::copy_word_async(reinterpret_cast<uint32_t*>(to.zeros) + lane, w.zeros + at, true);
  }

  // A lane turns two groups of its quad. Chunks past K meet zeros in x, so their scales must not be NaN.
  AWQ_DEVICE void turn(int groups) const {
    Window& window = windows_[warp];
    const int owner = lane / 4, pair = lane % 4;
    ptx::wait_for_all_copies();
    __syncwarp();
    uint32_t scales[kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      scales[slot] = at_byte<uint32_t>(&window.scales[slot][owner], 4 * pair);
    const uint4 zeros = window.zeros[owner];
    const uint32_t bytes = pair * 0x1111 + 0x4040;
    const uint32_t even = __byte_perm(zeros.x, zeros.z, bytes), odd = __byte_perm(zeros.y, zeros.w, bytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t halves = half ? 0x7632 : 0x5410, real = 2 * pair + half < groups ? ~0u : 0;
      window.turned[2 * pair + half][owner] = {
          {__byte_perm(scales[0], scales[1], halves) & real,
           __byte_perm(scales[2], scales[3], halves) & real},
          (even >> 4 * half & 0x0f0f0f0f) | (odd << 4 * (1 - half) & 0xf0f0f0f0)};
    }
    __syncwarp();
  }

  Window* windows_;
  int own_, column_, group_;
};

}  // namespace awq
