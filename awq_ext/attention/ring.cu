// A decoder's attention, from its joined projection to the input of the next: norm, rotary, append and sweep.
// One new token in 16 bits takes one kernel. Otherwise a kernel before it stores the keys and values.
#include "attention/block.cuh"
#include "attention/cluster_merge.cuh"

namespace awq {
namespace {

constexpr int kAppendWarps = 4;

// A sample's numbers, within bounds even where they are a stale guess.
struct Span {
  int start, length;

  static AWQ_DEVICE Span of(const Ring& ring, int sample) {
    const auto read = [&](const int64_t* from) {
      const int64_t value = ptx::load_past_l1(from + sample);
      return value < 0 ? 0 : value > 1 << 30 ? 1 << 30 : int(value);
    };
    return {read(ring.starts), read(ring.lengths)};
  }

  // A token of padding sees itself alone.
  AWQ_DEVICE Context context(const Attention& a, const Ring& ring, int token) const {
    const int own = length + token, oldest = max(own - ring.window + 1, length + a.tokens - a.capacity);
    const int first = min(own, max(start, oldest));
    Context context{own, own - first};
    context.capacity = a.capacity, context.origin = first % a.capacity;
    context.take_share(0, own - first + 1);
    return context;
  }
};

// A warp's work on one head: it norms it if there is a gain, and then rotates it. A lane takes pairs of
// elements. One warp alone issues slowly, so the constructor does all that can come before the previous
// kernel ends.
template <class T, int kSize>
class HeadPreparer {
 public:
  AWQ_DEVICE HeadPreparer(const Attention& a, const Ring& ring, int sample, int token, const T* head,
                          const void* gain, bool rotates)
      : ring_(ring),
        head_(head),
        gain_(static_cast<const T*>(gain)),
        size_(a.head_size),
        pairs_(rotates ? ring.pairs : 0) {
    const auto address = [&](const Angles& table, int pair) {
      const int64_t at = sample * table.sample_stride + token * table.token_stride + pair * table.pair_stride;
      return static_cast<const char*>(table.data) + at * (ring.has_wide_angles ? 4 : 2);
    };
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const bool is_split = pair(i) < pairs_ && !ring.is_interleaved;
      first_[i] = is_split ? pair(i) : min(2 * pair(i), size_ - 2),
      second_[i] = first_[i] + (is_split ? pairs_ : 1);
      cos_[i] = address(ring.cos, pair(i)), sin_[i] = address(ring.sin, pair(i));
      if (gain) ptx::prefetch_to_l2(gain_ + first_[i]), ptx::prefetch_to_l2(gain_ + second_[i]);
    }
  }

  // Gives `store` each element's index and value.
  template <class Store>
  AWQ_DEVICE void run(Store store) const {
    // Every load comes before the first use, so that they overlap.
    T x[kPairs][2], gains[kPairs][2] = {}, narrow[kPairs][2] = {};
    float wide[kPairs][2] = {};
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      x[i][0] = head_[first_[i]], x[i][1] = head_[second_[i]];
      if (gain_) gains[i][0] = gain_[first_[i]], gains[i][1] = gain_[second_[i]];
      if (pair(i) < pairs_ && ring_.has_wide_angles)
        wide[i][0] = read<float>(cos_[i]), wide[i][1] = read<float>(sin_[i]);
      if (pair(i) < pairs_ && !ring_.has_wide_angles)
        narrow[i][0] = read<T>(cos_[i]), narrow[i][1] = read<T>(sin_[i]);
    }
    float values[kPairs][2], squares = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      values[i][0] = to_float(x[i][0]), values[i][1] = to_float(x[i][1]);
      if (2 * pair(i) < size_) squares += values[i][0] * values[i][0] + values[i][1] * values[i][1];
    }
    if (gain_) {
      const float factor = rsqrtf(__fdividef(sum_over_lanes(squares), size_) + ring_.eps);
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i)
        values[i / 2][i % 2] *= factor * (to_float(gains[i / 2][i % 2]) + ring_.adds_one);
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float cos = wide[i][0] + to_float(narrow[i][0]), sin = wide[i][1] + to_float(narrow[i][1]);
      const float a = values[i][0], b = values[i][1];
      if (2 * pair(i) >= size_) continue;
      store(first_[i], pair(i) < pairs_ ? a * cos - b * sin : a);
      store(second_[i], pair(i) < pairs_ ? b * cos + a * sin : b);
    }
  }

 private:
  static constexpr int kPairs = kSize / 64;

  static AWQ_DEVICE int pair(int i) { return 32 * i + lane_index(); }
  template <class Angle>
  static AWQ_DEVICE Angle read(const char* from) {
    return *reinterpret_cast<const Angle*>(from);
  }

  const Ring& ring_;
  const T *head_, *gain_;
  int size_, pairs_, first_[kPairs], second_[kPairs];
  const char *cos_[kPairs], *sin_[kPairs];
};

// A warp takes one new key or value.
template <class T, class Stored>
__global__ __launch_bounds__(32 * kAppendWarps) void append_kernel(const __grid_constant__ Attention a,
                                                                   const __grid_constant__ Ring ring) {
  ptx::let_next_kernel_start();
  const int index = blockIdx.x * kAppendWarps + warp_index();
  const bool is_key = index % 2 == 0;
  const int head = index / 2 % a.kv_heads, token = index / 2 / a.kv_heads % a.tokens;
  const int sample = index / 2 / a.kv_heads / a.tokens;
  const T* from = (is_key ? a.token.key : a.token.value).at<T>(sample, token, head);
  const HeadPreparer<T, kMaxHeadSize> preparer(a, ring, sample, token, from, is_key ? ring.key_gain : nullptr,
                                               is_key);
  const CacheLayout& cache = is_key ? a.keys : a.values;
  Stored* to = static_cast<Stored*>(cache.data) + sample * cache.sample_stride + head * cache.head_stride;
  ptx::wait_for_previous_kernel();
  if (sample >= a.batch) return;
  const int length = Span::of(ring, sample).length;
  preparer.run([&](int element, float value) {
    to[(length + token) % a.capacity * cache.position_stride + element] =
        from_float<Stored>(to_float(from_float<T>(value)));
  });
}

// A block's rows are its query heads, and then the key and the value if it stores them.
template <class Token>
class TokenRow {
 public:
  AWQ_DEVICE TokenRow(const Attention& a, const Ring& ring, const BlockHeads& heads, int row)
      : row_(row),
        is_query_(row < heads.count),
        is_key_(row == heads.count),
        preparer_(a, ring, heads.sample, heads.token,
                  (is_query_ ? a.query
                   : is_key_ ? a.token.key
                             : a.token.value)
                      .at<T>(heads.sample, heads.token, is_query_ ? heads.first + row : heads.kv_head),
                  is_query_ ? ring.query_gain
                  : is_key_ ? ring.key_gain
                            : nullptr,
                  is_query_ || is_key_) {}

  AWQ_DEVICE void fill(Token& token) const {
    using Query = typename Token::Query;
    T* other = is_key_ ? token.key : token.value;
    preparer_.run([&](int element, float value) {
      if constexpr (std::is_same_v<Query, T>) {
        (is_query_ ? token.queries[row_] : other)[element] = from_float<T>(value);
      } else if (is_query_) {
        token.queries[row_][element] = value;
      } else {
        other[element] = from_float<T>(value);
      }
    });
  }

 private:
  using T = typename Token::Value;

  int row_;
  bool is_query_, is_key_;
  HeadPreparer<T, Token::kSize> preparer_;
};

template <class Sweep>
__global__ AWQ_SWEEP_BOUNDS(Sweep) void ring_kernel(const __grid_constant__ Attention a,
                                                    const __grid_constant__ Ring ring, float* workspace,
                                                    bool is_one_wave) {
  if constexpr (!Sweep::kCanRun) {
#if !AWQ_HIP
    __trap();  // never planned
#endif
  } else {
    using T = typename Sweep::Value;
    __shared__ typename Sweep::Token token;
    extern __shared__ __align__(16) float memory[];
    auto* records = reinterpret_cast<Records<Sweep::kSize>*>(memory);
    const BlockHeads heads(a);
    const int warp = warp_index();
    const bool is_clustered = gridDim.y > 1 && !workspace;
    ClusterMerge<Sweep::kSize> cluster(a, heads, records[blockDim.x / 32]);

    // All this overlaps the previous kernel, which seldom is the one that writes the span.
    const Span guess = Span::of(ring, heads.sample);
    Context context = guess.context(a, ring, heads.token);
    if (warp == 0 && is_one_wave) Sweep::prefetch(a, heads, context);
    for (int i = threadIdx.x; i < sizeof(token) / 16; i += blockDim.x)
      reinterpret_cast<uint4*>(&token)[i] = {};
    if (is_clustered) cluster.open();
    __syncthreads();
    Sweep sweep(a, heads, context, token, warp);
    // The last warps take the first rows, since the others hold a short context's positions.
    const int warps = blockDim.x / 32, rows = heads.count + 2 * a.appends;
    int row = warps - 1 - warp;
    TokenRow<typename Sweep::Token> own(a, ring, heads, row);

    ptx::wait_for_previous_kernel();
    const Span span = Span::of(ring, heads.sample);
    sweep.start();
    if (row < rows) own.fill(token);
#pragma unroll 1
    while ((row += warps) < rows) TokenRow<typename Sweep::Token>(a, ring, heads, row).fill(token);
    if (span.start != guess.start || span.length != guess.length) {
      context = span.context(a, ring, heads.token);
      sweep.start();
    }
    __syncthreads();
    if (is_one_wave) ptx::let_next_kernel_start();
    token.append(a, heads, context);

    sweep.run();
    ptx::let_next_kernel_start();
    sweep.publish(records[warp]);
    __syncthreads();
    const Delivery<T> deliver{a, heads, workspace};
    merge_warps<Sweep>(records, sweep.busy_warps(), a, heads,
                       [&](int head, int element, const Partial& total) {
                         is_clustered ? cluster.send(head, element, total) : deliver(head, element, total);
                       });
    if (is_clustered) cluster.receive(deliver);
  }
}

}  // namespace

void launch_attention(const Attention& a, const Ring& ring, const AttentionPlan& plan, float* workspace,
                      const Device& device, Stream stream) {
  const auto run = [&](auto value) {
    using T = decltype(value);
    LaunchShape shape = shape_of(a, plan, device), appending = shape;
    appending.grid = dim3(ceil_div(2 * a.batch * a.tokens * a.kv_heads, kAppendWarps));
    appending.threads = 32 * kAppendWarps, appending.shared_bytes = 0;
    if (a.cache_dtype == DType::kE5m2) {
      launch<append_kernel<T, E5m2>>(appending, device, stream, a, ring);
    } else if (!a.appends) {
      launch<append_kernel<T, T>>(appending, device, stream, a, ring);
    }
    shape.cluster = plan.merges_in_cluster ? plan.splits : 0;
    with_sweep<T>(a, plan, [&](auto* sweep) {
      using Sweep = std::remove_pointer_t<decltype(sweep)>;
      launch<ring_kernel<Sweep>>(shape, device, stream, a, ring, workspace, plan.is_one_wave);
    });
  };
  a.dtype == DType::kFloat16 ? run(Half{}) : run(BFloat16{});
  if (workspace) launch_merge_splits(a, plan, workspace, device, stream);
}

}  // namespace awq
