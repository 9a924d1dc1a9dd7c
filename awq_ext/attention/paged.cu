// Persistent blocks take pieces of the contexts in turn. The block with a context's last part merges them
// all.
#include "attention/block.cuh"
#include "attention/piece_queue.cuh"
#include "core/ticket_counter.cuh"

namespace awq {
namespace {

constexpr int kEntriesInSector = 8;  // of a page table, or of the lengths

// For one warp's lanes, or null. Short contexts stay whole, which tells this block's likely sample.
AWQ_DEVICE const int* likely_entries(const Attention& a, const Pages& pages) {
  const int sample = min(int(blockIdx.x) / pages.pieces_per_part, a.batch - 1),
            index = kEntriesInSector * lane_index();
  return index < a.capacity >> pages.bits ? pages.table + sample * pages.row_stride + index : nullptr;
}

class PagedContext : public Context {
 public:
  AWQ_DEVICE PagedContext(const Pages& pages, const Piece& piece)
      : Context{0, piece.end, piece.begin, piece.end, 0},
        pages_(pages),
        table_(pages.table + piece.sample * pages.row_stride) {}

  AWQ_DEVICE PageSlot slot(int position) const {
    return {min(max(table_[position >> pages_.bits], 0), pages_.count - 1),
            position & ((1 << pages_.bits) - 1)};
  }

  // By the whole block, or each lap would wait for its entries before it could ask for its rows.
  AWQ_DEVICE void prefetch_table() const {
    const int index = (begin >> pages_.bits) + kEntriesInSector * threadIdx.x;
    if (index <= (end - 1) >> pages_.bits) ptx::prefetch_to_l1(table_ + index);
  }

 private:
  const Pages& pages_;
  const int* table_;
};

struct Workspace {
  void* counter;
  uint64_t* flags;
  float* records;
  uint64_t stamp;
};

// Passes a part's result on to the context's last part, or there merges them in their order.
template <class T>
class PartMerge {
 public:
  AWQ_DEVICE PartMerge(const Attention& a, const Pages& pages, const Workspace& workspace, const Piece& piece,
                       int number)
      : a_(a), pages_(pages), workspace_(workspace), piece_(piece), number_(number) {}

  // By the whole block, before a barrier.
  AWQ_DEVICE void await_others() const {
    if (piece_.is_last_part() && threadIdx.x < piece_.part)
      ptx::take_flag(workspace_.flags + number_of(threadIdx.x), workspace_.stamp);
  }

  AWQ_DEVICE void deliver(const BlockHeads& heads, int head, int element, Partial total) const {
    constexpr int kAtOnce = 8;
    if (!piece_.is_last_part()) return total.write(record(piece_.part, head), a_.head_size, element);
#pragma unroll 1
    for (int first = 0; first < piece_.part; first += kAtOnce) {
      Partial parts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < piece_.part) parts[i] = Partial::read(record(first + i, head), a_.head_size, element);
      }
      total.merge(parts);
    }
    total.finish(static_cast<T*>(a_.out) + heads.row(a_, head) * a_.head_size + element);
  }

  // By the whole block, after a barrier.
  AWQ_DEVICE void announce() const {
    if (!piece_.is_last_part() && threadIdx.x == 0)
      ptx::set_flag(workspace_.flags + number_, workspace_.stamp);
  }

 private:
  AWQ_DEVICE int number_of(int part) const { return number_ - (piece_.part - part) * pages_.pieces_per_part; }

  AWQ_DEVICE float* record(int part, int head) const {
    return workspace_.records +
           int64_t{number_of(part)} * PagedPlan::floats_per_piece(pages_.heads_per_kv_head, a_.head_size) +
           head * record_floats(a_.head_size);
  }

  const Attention& a_;
  const Pages& pages_;
  const Workspace& workspace_;
  const Piece& piece_;
  int number_;
};

// A block's place in the queue, in shared memory. Its methods are for the scheduling warp.
struct Turn {
  QueueState queue;
  int number;
  Piece piece;

  // The last block opens the counter, and a block that finds it closed ends. So no drawn piece waits for one
  // whose block has yet to start, even where the blocks do not all fit on the GPU.
  AWQ_DEVICE void take_first(const PieceQueue& pieces, const TicketCounter& counter) {
    const QueueState state = pieces.open();
    if (blockIdx.x == gridDim.x - 1 && lane_index() == 0 && state.pieces > gridDim.x) counter.open();
    take(pieces, blockIdx.x, state);
  }

  AWQ_DEVICE void take_after(const Turn& last, const PieceQueue& pieces, const TicketCounter& counter) {
    int wanted = last.queue.pieces;
    if (lane_index() == 0 && wanted > gridDim.x && (last.number != blockIdx.x || counter.is_open())) {
      wanted = gridDim.x + counter.draw();
      if (wanted == last.queue.pieces - 1) counter.close();
    }
    take(pieces, from_lane(wanted, 0), last.queue);
  }

 private:
  AWQ_DEVICE void take(const PieceQueue& pieces, int wanted, QueueState state) {
    const Piece found = pieces.find(wanted, state);
    if (lane_index() == 0) queue = state, number = wanted, piece = found;
  }
};

template <class Sweep>
__global__ AWQ_SWEEP_BOUNDS(Sweep) void paged_kernel(const __grid_constant__ Attention a,
                                                     const __grid_constant__ Pages pages,
                                                     const __grid_constant__ Workspace workspace) {
  if constexpr (!Sweep::kCanRun) {
#if !AWQ_HIP
    __trap();  // never planned
#endif
  } else {
    using T = typename Sweep::Value;
    __shared__ typename Sweep::Token token;
    __shared__ Turn turns[2];  // this one and the next, in either order
    extern __shared__ __align__(16) float memory[];
    auto* records = reinterpret_cast<Records<Sweep::kSize>*>(memory);
    const int warp = warp_index();
    const bool schedules = warp == blockDim.x / 32 - 1;
    const TicketCounter counter(workspace.counter, workspace.stamp);
    const PieceQueue pieces(a, pages);

    ptx::let_next_kernel_start();
    // The weights of a block's matmuls have pushed these out of L2. L1 must wait for the previous kernel.
    const int* entries = warp == 0 ? likely_entries(a, pages) : nullptr;
    if (entries) ptx::prefetch_to_l2(entries);
    if (kEntriesInSector * threadIdx.x < a.batch)
      ptx::prefetch_to_l2(a.lengths + kEntriesInSector * threadIdx.x);
    ptx::wait_for_previous_kernel();
    if (entries) ptx::prefetch_to_l1(entries);
    if (schedules) turns[0].take_first(pieces, counter);
    __syncthreads();

    for (int now = 0; turns[now].piece.exists(); now = 1 - now) {
      const Piece& piece = turns[now].piece;
      const BlockHeads heads(pages.heads_per_kv_head, piece.sample, piece.heads);
      const PagedContext context(pages, piece);
      Sweep sweep(a, heads, context, token, warp);
      TokenLoader<typename Sweep::Token> loader(a, heads, context);
      context.prefetch_table();
      loader.load();
      sweep.start();
      loader.store(token);
      __syncthreads();

      sweep.run();
      sweep.publish(records[warp]);
      const PartMerge<T> merge(a, pages, workspace, piece, turns[now].number);
      merge.await_others();
      __syncthreads();
      if (schedules) turns[1 - now].take_after(turns[now], pieces, counter);
      merge_warps<Sweep>(
          records, sweep.busy_warps(), a, heads,
          [&](int head, int element, const Partial& total) { merge.deliver(heads, head, element, total); });
      __syncthreads();
      merge.announce();
    }
  }
}

}  // namespace

void launch_attention(const Attention& a, const Pages& pages, const PagedPlan& plan, char* workspace,
                      uint64_t stamp, const Device& device, Stream stream) {
  LaunchShape shape = shape_of(a, plan.block, device);
  shape.grid = dim3(plan.blocks);
  const Workspace parts{workspace, reinterpret_cast<uint64_t*>(workspace + PagedPlan::kCounterBytes),
                        reinterpret_cast<float*>(workspace + plan.records_offset(a)), stamp};
  const auto run = [&](auto value) {
    using T = decltype(value);
    with_sweep_of<T, T, PagedContext>(plan.block, [&](auto* sweep) {
      launch<paged_kernel<std::remove_pointer_t<decltype(sweep)>>>(shape, device, stream, a, pages, parts);
    });
  };
  a.dtype == DType::kFloat16 ? run(Half{}) : run(BFloat16{});
}

}  // namespace awq
