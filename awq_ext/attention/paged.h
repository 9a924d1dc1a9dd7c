// A serving engine's decoding step, over a cache whose samples own pages of it. Plain C++.
#pragma once

#include "attention/attention.h"

namespace awq {

// Position p of a sample lies in page table[sample][p >> bits]. Attention's capacity is what a row can name.
struct Pages {
  const int* table;
  int64_t row_stride;
  int count, bits;
  int window;                              // the most positions that a token sees
  int heads_per_kv_head, pieces_per_part;  // as Attention gives them, which would take divisions
};

// The kernel cuts each sample's context into parts, since only it sees the lengths. A *piece* is a part for
// one block's heads.
struct PagedPlan {
  static constexpr int kMostRounds = 4;  // the pieces that a block's fair share of the positions is cut into
  static constexpr int kCounterBytes = 16;

  AttentionPlan block;
  int blocks;

  // Each sample's last part is short, and the others are at least a fair share over kMostRounds.
  int64_t most_pieces(const Attention& a) const { return a.blocks_per_split() + kMostRounds * blocks; }

  // The workspace holds a counter, then a flag for each piece, and then their records.
  int64_t records_offset(const Attention& a) const {
    return kCounterBytes + round_up<int64_t>(8 * most_pieces(a), 16);
  }
  int64_t workspace_bytes(const Attention& a) const {
    return records_offset(a) + 4 * most_pieces(a) * floats_per_piece(a.heads_per_kv_head(), a.head_size);
  }
  static AWQ_HOST_DEVICE int floats_per_piece(int heads_per_kv_head, int head_size) {
    return (heads_per_kv_head < kHeadsPerBlock ? heads_per_kv_head : kHeadsPerBlock) *
           record_floats(head_size);
  }
};

PagedPlan plan_paged_attention(const Attention& attention, const Device& device);

void launch_attention(const Attention& attention, const Pages& pages, const PagedPlan& plan, char* workspace,
                      uint64_t stamp, const Device& device, Stream stream);

// New keys and values, for slot page * page_size + position. Elements are 16 bits, in aligned vectors.
struct PagedStore {
  HeadRows key, value;
  CacheLayout keys, values;
  const int64_t* slots;
  int tokens, heads, head_size, pages, page_bits;
};

void launch_store_paged(const PagedStore& store, const Device& device, Stream stream);

}  // namespace awq
