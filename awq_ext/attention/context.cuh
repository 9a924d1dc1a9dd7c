// What one block attends to: a run of one sample's positions, in one KV head's cache.
#pragma once

#include "attention/attention.h"
#include "attention/mask.cuh"
#include "core/elements.cuh"
#include "core/warp.cuh"
#include "ptx/async_copy.cuh"

namespace awq {

inline constexpr float kLog2E = 1.4426950408889634f;

// The grid is (samples x KV heads x tokens x blocks per KV head, splits). Blocks that read the same cache are
// neighbours.
struct BlockHeads {
  int sample, kv_head, token, first, count;

  AWQ_DEVICE explicit BlockHeads(const Attention& a) {
    const unsigned sharing = a.blocks_per_kv_head(), cache = blockIdx.x / sharing / a.tokens;
    const int skipped = blockIdx.x % sharing * kHeadsPerBlock;
    sample = cache / a.kv_heads, kv_head = cache % a.kv_heads, token = blockIdx.x / sharing % a.tokens;
    first = kv_head * a.heads_per_kv_head() + skipped;
    count = min(kHeadsPerBlock, a.heads_per_kv_head() - skipped);
  }

  // For a sample's one token, and one of the blocks that its heads take.
  AWQ_DEVICE BlockHeads(int heads_per_kv_head, int own_sample, unsigned block)
      : sample(own_sample), token(0) {
    const unsigned sharing = ceil_div<unsigned>(heads_per_kv_head, kHeadsPerBlock);
    kv_head = sharing == 1 ? block : block / sharing;
    const int skipped = (block - kv_head * sharing) * kHeadsPerBlock;
    first = kv_head * heads_per_kv_head + skipped, count = min(kHeadsPerBlock, heads_per_kv_head - skipped);
  }

  // Of the output.
  AWQ_DEVICE int64_t row(const Attention& a, int head) const {
    return (int64_t{sample} * a.tokens + token) * a.heads + first + head;
  }
};

struct PageSlot {
  int page, position;
};

// The cache-layout policy: how elements are stored, and where.
template <class Stored>
class HeadCache {
 public:
  AWQ_DEVICE HeadCache(const CacheLayout& layout, const BlockHeads& heads)
      : layout_(layout),
        base_(static_cast<Stored*>(layout.data) + heads.sample * layout.sample_stride +
              heads.kv_head * layout.head_stride) {}

  AWQ_DEVICE Stored* at(int position, unsigned element) const {
    return base_ + position * layout_.position_stride +
           element / kVectorWidth<Stored> * layout_.vector_stride + element % kVectorWidth<Stored>;
  }

  AWQ_DEVICE Stored* at(PageSlot slot, unsigned element) const {
    return at(slot.position, element) + slot.page * layout_.page_stride;
  }

  // By one warp, for caches aligned to 16 bytes whose positions follow each other.
  AWQ_DEVICE void prefetch(int begin, int end, int head_size) const {
    const int width = layout_.position_stride == kVectorWidth<Stored> ? kVectorWidth<Stored> : head_size;
    if (const int element = lane_index() * width;
        layout_.position_stride == width && element < head_size && begin < end)
      ptx::prefetch_to_l2(at(begin, element), (end - begin) * width * sizeof(Stored));
  }

 private:
  const CacheLayout& layout_;
  Stored* base_;
};

// Softmax ignores order, so a ring is read straight through.
struct Context {
  int timestep;    // of a new token
  int newest;      // the last token's position
  int begin, end;  // this block's positions
  int capacity;
  const uint8_t* holes = nullptr;  // the sample's mask, if it leaves out positions between others
  int origin = 0;                  // where in the cache position 0 lies

  // A guess may come before the previous kernel has written the lengths, so it must not leave them in L1.
  template <bool kIsGuess = false>
  static AWQ_DEVICE Context of_block(const Attention& a, const BlockHeads& heads) {
    int given = a.appends ? a.token.timestep : a.capacity;
    if (a.lengths) given = kIsGuess ? ptx::load_past_l1(a.lengths + heads.sample) : a.lengths[heads.sample];
    const int held = given < 0 ? 0 : min(unsigned(given) + a.appends, unsigned(a.capacity));
    const int length = max(0, held - (a.tokens - 1 - heads.token));
    Context context{given, a.appends && given >= a.capacity ? given % a.capacity : length - 1};
    context.capacity = a.capacity;
    context.take_share(0, length);
    return context;
  }

  // By the whole block.
  AWQ_DEVICE void narrow_to(const uint8_t* mask, MaskSpan* scratch) {
    const MaskSpan span = MaskSpan::of(mask, newest + 1, scratch);
    take_share(span.begin, span.end);
    if (span.has_holes()) holes = mask;
  }

  AWQ_DEVICE void take_share(int first, int last) {
    constexpr unsigned kRun = 16;  // keeps splits on whole cache lines
    const int each = kRun * ceil_div<unsigned>(ceil_div<unsigned>(last - first, kRun), gridDim.y);
    begin = first + each * blockIdx.y, end = min(last, begin + each);
  }

  AWQ_DEVICE bool holds(int position) const { return begin <= position && position < end; }

  AWQ_DEVICE int slot(int position) const {
    return origin + position - (origin + position >= capacity ? capacity : 0);
  }

  // Past the end a cache may hold NaN, which a weight of zero would not hide.
  AWQ_DEVICE int readable(int position) const { return min(position, end - 1); }

  // In powers of two, as is `slope`.
  AWQ_DEVICE float score(const Attention& a, int position, float product, float slope) const {
    const int age = newest - position + (position > newest ? capacity : 0);
    const bool counts = position < end && (!holes || holes[position]);
    return counts ? fmaf(product, kLog2E * (a.softcap ? a.softcap : a.scale), -slope * age) : -INFINITY;
  }
};

// Under a softcap, a product goes through this before `score`.
AWQ_DEVICE float capped(const Attention& a, float product) {
  return tanhf(product * __fdividef(a.scale, a.softcap));
}

AWQ_DEVICE float slope_of(const Attention& a, const BlockHeads& heads, int head) {
  return a.slopes && head < heads.count ? kLog2E * a.slopes[heads.first + head] : 0;
}

}  // namespace awq
