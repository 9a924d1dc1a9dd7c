// How the blocks of paged attention share out contexts whose lengths may differ a thousandfold.
//
// Every block works out the same cut from the lengths. Pieces are numbered by sample, then by part, then by
// heads, so a piece's earlier parts have been taken before it.
#pragma once

#include "attention/context.cuh"
#include "attention/paged.h"

namespace awq {

inline constexpr int kMostParts = 32;  // of a sample; one block merges them all

// Its members are all zero if there is none left.
struct Piece {
  int block;       // as BlockHeads counts them
  int begin, end;  // its positions
  int part, parts;

  AWQ_DEVICE bool exists() const { return parts > 0; }
  AWQ_DEVICE bool is_last_part() const { return part == parts - 1; }
  AWQ_DEVICE bool operator==(const Piece& other) const {
    return block == other.block && begin == other.begin && end == other.end && part == other.part &&
           parts == other.parts;
  }
};

AWQ_DEVICE int pieces_per_part(const Attention& a) { return a.kv_heads * a.blocks_per_kv_head(); }

// What a block keeps between its pieces.
struct QueueState {
  int longest;  // of a part, unless there would be too many
  int pieces;
  int sample, parts_before;  // where the search stands
};

// For one warp. A guess may come before the previous kernel has written the lengths, so it keeps out of L1.
template <bool kIsGuess>
class PieceQueue {
 public:
  AWQ_DEVICE PieceQueue(const Attention& a, const Pages& pages) : a_(a), pages_(pages) {}

  AWQ_DEVICE QueueState open() const {
    const float positions = sum_over_samples([&](int seen) { return float(seen); });
    const float fair = positions * pieces_per_part(a_) / gridDim.x;
    const float rounds = fminf(fmaxf(ceilf(fair / kLongestRound), 1), PagedPlan::kMostRounds);
    const int even = fmaxf(fminf(kSlack * fair / rounds, 1 << 30), kShortestPart);
    const int pieces = count_pieces(even);
    // Parts up to twice as long are quicker, if then no block needs a second one.
    const bool may_fit = rounds == 1 && a_.batch * pieces_per_part(a_) <= gridDim.x;
    for (int longest = even; may_fit && pieces > gridDim.x && (longest += longest / 4) < 2 * even;) {
      if (const int fewer = count_pieces(longest); fewer <= gridDim.x) return {longest, fewer};
    }
    return {even, pieces};
  }

  // Numbers must not fall from one call to the next.
  AWQ_DEVICE Piece find(int number, QueueState& state) const {
    if (number >= state.pieces) return {};
    const int wanted = number / pieces_per_part(a_);
    for (; state.sample < a_.batch; state.sample += 32) {
      const int sample = state.sample + lane_index(), length = sample < a_.batch ? length_of(sample) : 0;
      const int parts = sample < a_.batch ? parts_of(seen(length), state.longest) : 0;
      const int through = state.parts_before + running_sum(parts);
      if (const uint32_t later = lanes_where(through > wanted)) {
        const int lane = __ffs(later) - 1;
        return cut(state.sample + lane, number % pieces_per_part(a_), from_lane(length, lane),
                   wanted - from_lane(through - parts, lane), from_lane(parts, lane));
      }
      state.parts_before = from_lane(through, 31);
    }
    return {};  // the lengths changed under a guess
  }

 private:
  static constexpr int kShortestPart = 192;    // merging a shorter one costs more than it saves
  static constexpr float kLongestRound = 768;  // positions; beyond it, finer pieces even out the blocks
  static constexpr float kSlack = 1.1f;        // so that a context a little over the mean stays whole

  AWQ_DEVICE int length_of(int sample) const {
    return min(max(kIsGuess ? ptx::load_past_l1(a_.lengths + sample) : a_.lengths[sample], 0), a_.capacity);
  }
  AWQ_DEVICE int seen(int length) const { return min(length, pages_.window); }
  static AWQ_DEVICE int parts_of(int seen, int longest) {
    return min(max(int(ceil_div<unsigned>(seen, longest)), 1), kMostParts);
  }

  template <class Measure>
  AWQ_DEVICE auto sum_over_samples(Measure measure) const {
    decltype(measure(0)) sum = 0;
#pragma unroll 4
    for (int sample = lane_index(); sample < a_.batch; sample += 32) sum += measure(seen(length_of(sample)));
    return sum_over_lanes(sum);
  }

  AWQ_DEVICE int count_pieces(int longest) const {
    return pieces_per_part(a_) * sum_over_samples([&](int seen) { return parts_of(seen, longest); });
  }

  AWQ_DEVICE Piece cut(int sample, int heads, int length, int part, int parts) const {
    const int each = round_up<unsigned>(ceil_div<unsigned>(seen(length), parts), 16);
    const int begin = min(length - seen(length) + each * part, length);
    return {sample * pieces_per_part(a_) + heads, begin, min(begin + each, length), part, parts};
  }

  const Attention& a_;
  const Pages& pages_;
};

}  // namespace awq
