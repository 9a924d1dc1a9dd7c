// Attention of a few query tokens per sample over a cache. Plain C++.
#pragma once

#include "core/common.h"
#include "core/device.h"

namespace awq {

inline constexpr int kMaxHeadSize = 256;
inline constexpr int kHeadsPerBlock = 8;  // query heads of one KV head; the narrow side of an mma
inline constexpr int kFewestWarps = 4, kMostWarps = 8;
inline constexpr int kMostTokenBytes = 12 * 1024;  // of shared memory, beside the warps' records

// [batch, tokens, heads, head_size]. Strides here are in elements.
struct HeadRows {
  const void* data;
  int64_t sample_stride, token_stride, head_stride;

  template <class T>
  AWQ_HOST_DEVICE const T* at(int sample, int token, int head) const {
    return static_cast<const T*>(data) + sample * sample_stride + token * token_stride + head * head_stride;
  }
};

// A position's elements lie in 16-byte vectors. These follow each other in the ordinary layout, and are a
// whole capacity apart in FasterTransformer's keys.
struct CacheLayout {
  void* data;
  int64_t sample_stride, head_stride, position_stride, vector_stride;
  int64_t page_stride = 0;  // in a paged cache, whose samples have no stride
};

// What single_query_attention adds to the cache, which it treats as a ring.
struct NewToken {
  HeadRows key, value;
  int timestep;  // unless there are lengths
  int rotary_size;
  double log2_frequency_step;  // from one rotated pair to the next
  bool neox;
};

struct Attention {
  int batch, tokens, heads, kv_heads, head_size, capacity;  // head_size is a multiple of 4
  DType dtype, cache_dtype;
  HeadRows query;
  CacheLayout keys, values;
  const int* lengths;   // or null
  const float* slopes;  // or null
  const float* sinks;   // or null; each head's score for a position that has no value
  float scale;
  float softcap;         // or 0
  void* out;             // contiguous
  bool appends = false;  // whether the sweep's own kernel stores the one new token
  NewToken token{};
  const uint8_t* mask = nullptr;  // [batch, capacity], or null; only without a new token

  AWQ_HOST_DEVICE int heads_per_kv_head() const { return heads / kv_heads; }
  int blocks_per_split() const { return batch * tokens * kv_heads * blocks_per_kv_head(); }
  int64_t rows() const { return int64_t{batch} * tokens * heads; }
  AWQ_HOST_DEVICE int blocks_per_kv_head() const { return ceil_div(heads_per_kv_head(), kHeadsPerBlock); }
};

// [batch, tokens, pairs], of float32 or the queries' type.
struct Angles {
  const void* data;
  int64_t sample_stride, token_stride, pair_stride;
};

// What ring_attention adds: it norms, rotates and stores the new tokens. Position p lies at p % capacity.
struct Ring {
  const int64_t *starts, *lengths;    // each sample's first position that counts, and its first new one
  int window;                         // the most positions that a token sees
  const void *query_gain, *key_gain;  // or null
  float eps;
  bool adds_one;
  Angles cos, sin;
  int pairs;  // that are rotated
  bool is_interleaved, has_wide_angles;
};

// A record is one head's weighted sums of values over some positions, and then their softmax's state.
AWQ_HOST_DEVICE constexpr int record_floats(int head_size) { return head_size + 4; }

struct AttentionPlan {
  bool uses_tensor_cores;
  int padded_head_size;  // that the kernel was compiled for
  int splits;            // of each sample's context, merged in a fixed order
  int warps;
  // Every block has an SM to itself, so it overlaps its start and its end with the kernels around it.
  bool is_one_wave;
  bool merges_in_cluster;  // and not through a workspace and a second kernel

  int record_bytes() const {
    return (warps + merges_in_cluster) * kHeadsPerBlock * record_floats(padded_head_size) * 4;
  }

  int64_t workspace_floats(const Attention& a) const {
    return splits > 1 && !merges_in_cluster ? a.rows() * splits * record_floats(a.head_size) : 0;
  }
};

int attention_carveout(const Device& device);  // as LaunchShape's

AttentionPlan plan_attention(const Attention& attention, const Device& device);
AttentionPlan plan_attention(const Attention& attention, const Ring& ring, const Device& device);

void launch_attention(const Attention& attention, const AttentionPlan& plan, float* workspace,
                      const Device& device, Stream stream);
void launch_attention(const Attention& attention, const Ring& ring, const AttentionPlan& plan,
                      float* workspace, const Device& device, Stream stream);
void launch_merge_splits(const Attention& attention, const AttentionPlan& plan, float* workspace,
                         const Device& device, Stream stream);

}  // namespace awq
