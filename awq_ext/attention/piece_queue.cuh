// How the blocks of paged attention share out contexts whose lengths may differ a thousandfold.
//
// Every block works out the same cut from the lengths. Pieces are numbered by sample, then by part, then by
// heads, so a piece's earlier parts have been taken before it.
#pragma once

#include "attention/context.cuh"
#include "attention/paged.h"

namespace awq {

inline constexpr int kMostParts = 32;      // of a sample; one block merges them all
inline constexpr int kLongestWhole = 320;  // up to here, merging parts costs more than they save

struct Piece {
  int sample, heads;  // the second counts the blocks that a sample's heads take
  int begin, end;     // its positions
  int part, parts;    // the second is 0 if no piece is left

  AWQ_DEVICE bool exists() const { return parts > 0; }
  AWQ_DEVICE bool is_last_part() const { return part == parts - 1; }
};

// What a block keeps between its pieces.
struct QueueState {
  float parts_per_position;  // 0 if every context is whole
  int pieces;
  int sample, parts_before;  // where the search stands
};

// For one warp, which the whole block waits for. So this avoids integer divisions.
class PieceQueue {
 public:
  AWQ_DEVICE PieceQueue(const Attention& a, const Pages& pages) : a_(a), pages_(pages) {}

  AWQ_DEVICE QueueState open() const {
    float positions = 0;
    bool is_long = false;
    for_own_samples([&](int seen) { positions += seen, is_long |= seen > kLongestWhole; });
    const int whole = a_.batch * pages_.pieces_per_part;
    if (!lanes_where(is_long)) return {0, whole};

    const float fair = __fdividef(sum_over_lanes(positions) * pages_.pieces_per_part, gridDim.x);
    // If it can be done, no block takes a second piece, whose start and end it would leave the memory idle
    // for.
    const float bearable = kUnevenness * fair + kPositionsPerStart;
#pragma unroll 1
    for (float longest = fmaxf(kSlack * fair, kShortestPart); whole <= gridDim.x && longest < bearable;
         longest *= kStep) {
      if (const QueueState cut = cut_into(longest); cut.pieces <= gridDim.x) return cut;
    }
    const float rounds = fminf(ceilf(fair * (1 / kLongestRound)), PagedPlan::kMostRounds);
    return cut_into(fmaxf(__fdividef(kSlack * fair, rounds), kPositionsPerStart));
  }

  // Numbers must not fall from one call to the next.
  AWQ_DEVICE Piece find(unsigned number, QueueState& state) const {
    if (number >= state.pieces) return {};
    const int wanted = number / pages_.pieces_per_part, heads = number - wanted * pages_.pieces_per_part;
    if (state.parts_per_position == 0) {
      const int length = length_of(wanted);
      return {wanted, heads, length - seen(length), length, 0, 1};
    }
#pragma unroll 1
    for (;; state.sample += 32) {
      const int sample = state.sample + lane_index(), length = sample < a_.batch ? length_of(sample) : 0;
      const int parts = parts_of(seen(length), state.parts_per_position);
      const int through = state.parts_before + running_sum(parts);
      if (const uint32_t later = lanes_where(through > wanted)) {
        const int lane = __ffs(later) - 1;
        return part_of({state.sample + lane, heads, 0, from_lane(length, lane),
                        wanted - from_lane(through - parts, lane), from_lane(parts, lane)});
      }
      state.parts_before = from_lane(through, 31);
    }
  }

 private:
  // In positions, and fitted to timings on Hopper.
  static constexpr float kShortestPart = 128, kPositionsPerStart = 384;
  static constexpr float kLongestRound = 768;  // beyond it, finer pieces even out the blocks
  static constexpr float kSlack = 1.1f;        // so that a context a little over the mean stays whole
  static constexpr float kUnevenness = 1.4f;   // fewer SMs could not keep the memory busy
  static constexpr float kStep = 1.2f;

  AWQ_DEVICE int length_of(int sample) const { return min(max(a_.lengths[sample], 0), a_.capacity); }
  AWQ_DEVICE int seen(int length) const { return min(length, pages_.window); }
  static AWQ_DEVICE int parts_of(int seen, float parts_per_position) {
    return seen <= kLongestWhole ? 1 : fminf(ceilf(seen * parts_per_position), kMostParts);
  }

  template <class Use>
  AWQ_DEVICE void for_own_samples(Use use) const {
#pragma unroll 1
    for (int sample = lane_index(); sample < a_.batch; sample += 32) use(seen(length_of(sample)));
  }

  AWQ_DEVICE QueueState cut_into(float longest) const {
    const float parts_per_position = __fdividef(1, longest);
    int parts = 0;
    for_own_samples([&](int seen) { parts += parts_of(seen, parts_per_position); });
    return {parts_per_position, pages_.pieces_per_part * sum_over_lanes(parts)};
  }

  // Its `end` comes as the context's. The last part takes whatever rounding has left.
  AWQ_DEVICE Piece part_of(Piece piece) const {
    const int length = piece.end, each = 16 * int(ceilf(__fdividef(seen(length) / 16, piece.parts)));
    piece.begin = min(length - seen(length) + each * piece.part, length);
    if (!piece.is_last_part()) piece.end = min(piece.begin + each, length);
    return piece;
  }

  const Attention& a_;
  const Pages& pages_;
};

}  // namespace awq
