// The producer warpgroup of an elastic tile. One warp finds tiles and hands their routes to the others
// through a short queue, one thread copies weights, and two warps gather x.
#pragma once

#include "core/ticket_counter.cuh"
#include "matmul/producer.cuh"
#include "matmul/tile_queue.cuh"

namespace awq {

template <class C>
struct RouteQueue {
  static constexpr int kEntries = 3, kGatherThreads = 64;

  typename C::Route routes[kEntries];  // one without tokens ends the block
  ptx::Barrier written[kEntries], done[kEntries];
  ptx::Barrier wanted;  // the copies are near the end of a tile
  unsigned is_routed[kMostSlotsPerSweep / 32];

  AWQ_DEVICE void init_barriers() {
    static_assert(sizeof(RouteQueue) <= kTileQueueBytes);
    for (int i = 0; i < kEntries; ++i) written[i].init(32), done[i].init(C::kThreads + kGatherThreads);
    wanted.init(1);
  }

  // Calls use(route) for each of the block's tiles.
  template <bool kReportsDone, class Use>
  AWQ_DEVICE void for_each(Use use) {
#pragma unroll 1
    for (RingPosition entry;; entry.advance(kEntries)) {
      written[entry.index].wait(entry.parity);
      if (routes[entry.index].tokens == 0) return;
      use(routes[entry.index]);
      if (kReportsDone) done[entry.index].arrive();
    }
  }
};

template <class C>
class ElasticProducer {
  using Queue = RouteQueue<C>;

 public:
  static constexpr int kArrivals = 1 + Queue::kGatherThreads;  // for each stage

  AWQ_DEVICE ElasticProducer(const Matmul<typename C::Layout>& matmul, const TensorMaps<C>& maps,
                             const SharedMemory<C>& shared)
      : matmul_(matmul),
        maps_(maps.weights),
        shared_(shared),
        queue_(*shared.template fixed<Queue>()),
        groups_(matmul.problem) {}

  // `warp` counts from the warpgroup's first.
  AWQ_DEVICE void run(int warp) const {
    if (warp == 1) {
      prefetch(TileFinder<C, true>(matmul_).find(blockIdx.x));
      ptx::wait_for_previous_kernel();  // the others go by its routes
      find_tiles();
    } else if (warp > 1) {
      gather_x(32 * (warp - 2) + lane_index());
    } else if (ptx::elect_one()) {
      copy_weights();
    }
  }

 private:
  // Stages. Any sooner, and a block would take tiles that another is about to be free for.
  static constexpr int kLead = 4;

  // The tensor maps stack the experts.
  AWQ_DEVICE Corner corner(int expert, int column, int index) const {
    const auto& w = matmul_.weights;
    return {expert * w.stacked_rows() + index * kStageDepth, column,
            expert * w.groups() + groups_.first(index), groups_per_stage(matmul_.problem)};
  }

  AWQ_DEVICE void prefetch(const GroupedTile& tile) const {
    if (tile.tokens && ptx::elect_one()) {
#pragma unroll 1
      for (int index = 0; index < min(matmul_.plan.depth, kPrefetchStages); ++index)
        Weights<C>::prefetch(maps_, corner(tile.expert, tile.column, index));
    }
    __syncwarp();
  }

  // The first block, which the GPU starts first, opens the counter. Each tile is followed by one draw.
  AWQ_DEVICE void find_tiles() const {
    const TicketCounter counter(matmul_.buffers.workspace, matmul_.buffers.stamp);
    const bool draws = matmul_.buffers.workspace, leads = draws && lane_index() == 0;
    TileFinder<C> finder(matmul_);
    RingPosition entry;
#pragma unroll 1
    for (int turn = 0, number = blockIdx.x;; ++turn, entry.advance(Queue::kEntries)) {
      const GroupedTile tile = turn == 0 || draws ? finder.find(number) : GroupedTile{};
      if (turn == 0) prefetch(tile);
      queue_.done[entry.index].wait(entry.parity ^ 1);  // passes at once on the first lap
      write(queue_.routes[entry.index], tile, finder.count());
      queue_.written[entry.index].arrive();
      if (tile.tokens == 0) {
        if (leads && turn > 0 && number - gridDim.x + 1 == finder.tiles_passed()) counter.close();
        return ptx::let_next_kernel_start();
      }
      if (leads && number == 0) counter.open();
      queue_.wanted.wait(turn & 1);
      if (leads && turn == 0) counter.await_opening();
      number = from_lane(leads ? gridDim.x + counter.draw() : 0, 0);
    }
  }

  AWQ_DEVICE void write(typename C::Route& route, const GroupedTile& tile, int count) const {
    constexpr int kEach = ceil_div(C::kTokens, 32);
    const Routing& routing = matmul_.weights.routing;
    const int used = min(tile.tokens, max(count, 0) - tile.first);
    unsigned slots[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      slots[i] = 32 * i + lane_index() < used ? routing.slots[tile.first + 32 * i + lane_index()] : -1;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int token = 32 * i + lane_index();
      if (token >= tile.tokens) break;
      const bool is_slot = slots[i] < matmul_.problem.m;
      route.y_row[token] = is_slot ? slots[i] : -1;
      route.x_row[token] = is_slot ? slots[i] / routing.slots_per_x_row : -1;
    }
    if (lane_index() != 0) return;
    route.expert = tile.expert, route.column = tile.column, route.tokens = tile.tokens;
    route.is_experts_only_row = tile.is_experts_only_row;
  }

  AWQ_DEVICE void copy_weights() const {
    const int depth = matmul_.plan.depth;
    RingPosition entry;
    queue_.template for_each<false>([&](const typename C::Route& route) AWQ_INLINE {
      const int expert = route.expert, column = route.column;
      const uint64_t policy = ptx::cache_policy(route.is_experts_only_row);
#pragma unroll 1
      for (int index = 0; index < depth; ++index, entry.advance(matmul_.plan.stages)) {
        if (index == max(0, depth - kLead)) queue_.wanted.arrive();
        shared_.barriers.drained[entry.index].wait(entry.parity ^ 1);
        shared_.stage(entry.index)
            .weights.copy(maps_, corner(expert, column, index), shared_.barriers.filled[entry.index], policy);
      }
    });
  }

  // Every instruction here takes time from the tensor cores. Rows of padding keep whatever they held: tokens
  // never mix, and those are not stored.
  AWQ_DEVICE void gather_x(int thread) const {
    constexpr int kVectors = kStageDepth / 8;
    static_assert(4 * Queue::kGatherThreads / kVectors == kExpertBlock && !Weights<C>::kCanInterleave);
    const int vector = thread % kVectors, top = thread / kVectors * 4;
    const unsigned stride = 2 * unsigned(matmul_.buffers.x_stride);  // in bytes
    RingPosition entry;
    queue_.template for_each<true>([&](typename C::Route& route) AWQ_INLINE {
      const int tokens = route.tokens;
      if (const auto* weights = reinterpret_cast<const uint32_t*>(matmul_.weights.routing.weights)) {
#pragma unroll 1
        for (int token = thread; token < tokens;
             token += Queue::kGatherThreads) {  // they land with the first stage
          if (const int slot = route.y_row[token]; slot >= 0)
            ptx::copy_word_async(&route.weight_bits[token], weights + slot, true);
        }
      }
#pragma unroll 1
      for (int index = 0; index < matmul_.plan.depth; ++index, entry.advance(matmul_.plan.stages)) {
        const bool is_past_k =
            C::Layout::kTraits.packing.pads_k && index * kStageDepth + 8 * vector >= matmul_.problem.k;
        const uint4* x =
            static_cast<const uint4*>(matmul_.buffers.x) + (is_past_k ? 0 : index * kVectors + vector);
        const uint32_t first = ptx::shared_address(shared_.stage(entry.index).x[vector / 8][top]);
        uint32_t to[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) to[i] = first + 128 * i + 16 * swizzle<8>(top + i, vector % 8);
        const auto* rows = reinterpret_cast<const int4*>(route.x_row + top);
        int4 fours[C::kTokens / kExpertBlock + 1];
        fours[0] = rows[0];
        shared_.barriers.drained[entry.index].wait(entry.parity ^ 1);
#pragma unroll
        for (int block = 0; block < C::kTokens / kExpertBlock; ++block) {
          if (kExpertBlock * (block + 1) < C::kTokens)
            fours[block + 1] = rows[4 * (block + 1)];  // past the tile, unused
          const int four[] = {fours[block].x, fours[block].y, fours[block].z, fours[block].w};
#pragma unroll
          for (int i = 0; i < 4; ++i)
            ptx::copy_row_async(to[i] + 128 * kExpertBlock * block, x, four[i], stride, is_past_k);
          if (kExpertBlock * (block + 1) >= tokens) break;
        }
        shared_.barriers.filled[entry.index].arrive_after_copies();
      }
    });
    ptx::wait_for_all_copies();
  }

  const Matmul<typename C::Layout>& matmul_;
  const typename Weights<C>::Maps& maps_;
  SharedMemory<C> shared_;
  Queue& queue_;
  GroupMap groups_;
};

}  // namespace awq
