// A consumer warp's side of the wgmma loop's ring of stages.
#pragma once

#include "core/unroll.cuh"
#include "matmul/stage.cuh"

namespace awq {

// racecheck counts an arrival only for the lane that makes it.
template <class C>
inline constexpr int kReleasingLanes = Weights<C>::kCopiesRuns ? 32 : 1;

template <class C>
class RingReader {
 public:
  AWQ_DEVICE RingReader(const Matmul<typename C::Layout>& matmul, const SharedMemory<C>& shared, int warp,
                        int lane, RingPosition entry = {})
      : matmul_(matmul),
        shared_(shared),
        groups_(matmul.problem),
        lane_(lane),
        cursor_(shared.cursor(warp, lane)),
        entry_(entry) {}

  // Of a tile that starts at `column`.
  AWQ_DEVICE void start(int stage, int column) {
    cursor_.start(matmul_.weights, column, groups_.first(stage));
  }

  AWQ_DEVICE RingPosition position() const { return entry_; }

 protected:
  AWQ_DEVICE void wait_until_filled() const { shared_.barriers.filled[entry_.index].wait(entry_.parity); }
  AWQ_DEVICE const Stage<C>& next_stage() const { return shared_.stage(entry_.index); }

  // Returns the ring entry to release once nothing reads it any more.
  AWQ_DEVICE int advance() {
    const int finished = entry_.index;
    entry_.advance(matmul_.plan.stages);
    return finished;
  }

  // Calls use(so many chunks), which always have one group: a *run*.
  template <class Use>
  AWQ_DEVICE void with_run_length(Use use) const {
    const int chunks = chunks_per_run(matmul_.problem);
    // In this order the usual one comes first in the code, where it is fetched sooner.
    chunks == 1 ? use(Constant<1>{}) : chunks == 2 ? use(Constant<2>{}) : use(Constant<kChunksPerStage>{});
  }

  AWQ_DEVICE bool is_releasing_lane() const { return kReleasingLanes<C> == 32 || lane_ == 0; }

  AWQ_DEVICE void release(int index, bool is_releasing) const {
    __syncwarp();
    if (is_releasing) shared_.barriers.drained[index].arrive();
  }

  // An arrival can overtake a load that nothing has waited for, and the next copy then overwrites what that
  // reads. So the answer takes a detour through the scales. A fence would wait for stores too.
  AWQ_DEVICE bool is_releasing_after(float sum_of_scales) const {
    constexpr uint32_t kSignallingNan = 0x7f800001;  // which no addition gives
    return is_releasing_lane() & (__float_as_uint(sum_of_scales) != kSignallingNan);
  }
  AWQ_DEVICE bool is_releasing_after(const FragmentFloats& scales) const {
    return is_releasing_after(scales.fragment[0] + scales.fragment[1] +
                              (scales.fragment[2] + scales.fragment[3]));
  }

  const Matmul<typename C::Layout>& matmul_;
  SharedMemory<C> shared_;
  StageRange range_;
  GroupMap groups_;
  int lane_;
  typename Weights<C>::Cursor cursor_;
  RingPosition entry_;
};

}  // namespace awq
