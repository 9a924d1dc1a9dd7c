// Decodes a matrix with each of a layout's decoders, compiled against host_cuda/. LAYOUT names its struct and
// LAYOUT_HEADER its header. It reads sizes and tensors, and writes a line and W [K, N] for each decoder.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "core/unroll.cuh"
#include "decode/column_reader.cuh"
#include "decode/weight_tile.cuh"
#include LAYOUT_HEADER

using namespace awq;

namespace {

constexpr int kWarps = kCopyThreads / 32;

int read_int() {
  int value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) std::exit(1);
  return value;
}

const uint32_t* read_tensor() {
  const size_t bytes = read_int();
  void* data = std::aligned_alloc(16, round_up<size_t>(bytes, 16));
  if (std::fread(data, 1, bytes, stdin) != bytes) std::exit(1);
  return static_cast<const uint32_t*>(data);
}

template <class Layout>
Layout read_layout(int k, int n, int group_size) {
  const uint32_t *codes = read_tensor(), *second = read_tensor(), *third = read_tensor();
  if constexpr (requires { typename Layout::Chunk; }) {
    return {codes,      second,    reinterpret_cast<const typename Layout::Chunk*>(third), k, n,
            read_int(), read_int()};
  } else if constexpr (Layout::kTraits.scales.has_column_scales) {
    return {reinterpret_cast<decltype(Layout::codes)>(codes),
            second,
            reinterpret_cast<const float*>(third),
            k,
            n,
            group_size,
            read_int()};
  } else if constexpr (requires { &Layout::of; }) {
    return Layout::of(codes, second, third, k, n, group_size);
  } else {
    return {codes, second, third, k, n, group_size};
  }
}

struct Dense {
  int k, n;
  std::vector<float> values = std::vector<float>(k * n, NAN);

  void set(int row, int column, float value) {
    if (row < k && column < n) values[row * n + column] = value;
  }
  void write(const char* decoder, const char* rounding) const {
    std::printf("%s %s\n", decoder, rounding);
    std::fwrite(values.data(), sizeof(float), values.size(), stdout);
  }
};

template <class Scale, bool kKeepsSignOfZero, class Layout>
void decode_by_columns(const Layout& w) {
  using Reader = ColumnReader<Layout, Scale>;
  Dense dense{w.k, w.n};
  for (int chunk = 0; chunk < ceil_div(w.k, kChunkDepth); ++chunk) {
    for (int octet = 0; octet < ceil_div(w.n, 8); ++octet) {
      const auto store = [&](int own_chunk, int row, const Octet& weights, bool counts) {
        for (int j = 0; counts && j < 8; ++j)
          dense.set(own_chunk * kChunkDepth + row, 8 * octet + j, weights.value[j]);
      };
      Reader::template decode<kKeepsSignOfZero>(w, Reader::fetch(w, chunk, octet), chunk, octet, store);
    }
  }
  dense.write("reader", "float32");
}

// Sends labels through the epilogue's permutation, to learn the column of each operand row and fragment.
template <class Tile>
void find_columns(int (&column_of)[8][kFragments], int lane) {
  uint32_t labels[kFragments];
  for (int i = 0; i < kFragments; ++i) labels[i] = twice(lane % 4 * 2 * kFragments + i) + (kFragments << 16);
  const uint4 octet = Tile::to_octet(labels, lane);
  for (int j = 0; j < 8; ++j) {
    const int label = reinterpret_cast<const uint16_t*>(&octet)[j];
    column_of[label / kFragments][label % kFragments] = Tile::octet_column(lane) + j;
  }
}

// One block's walk over K, as in matmul/mma.cuh.
template <class Mode, class Layout>
void decode_columns_from(const Layout& w, int group_size, int left, Dense& dense) {
  using Tile =
      WeightTile<Layout, kWarps, Mode::kInterleaved || kIsHalf<typename Mode::Value>>;  // so both forms run
  using P = Pair<typename Mode::Value>;
  const auto tile = std::make_unique<Tile>();
  std::vector<uint4> cursor_memory(Layout::kTraits.packing.cursor_bytes_per_column * kWarps * kWarpColumns /
                                   16);
  float factor = 1;
  if constexpr (requires { Tile::kColumnFactor; }) factor = Tile::kColumnFactor;
  int column_of[8][kFragments];
  host_cuda::run_block([&] {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, stages = ceil_div(w.k, kStageDepth);
    find_columns<Tile>(column_of, lane);
    typename Tile::Cursor cursor(cursor_memory.data(), warp, lane);
    typename Tile::Locator locate;
    cursor.start(w, left, 0);
    for (int stage = 0, refill_at = 0; stage < stages; ++stage) {
      const int top = stage * kStageDepth, first = top / group_size;
      if (stage == refill_at) refill_at = cursor.refill(w, first, stages);
      __syncthreads();
      tile->copy(w, locate(w, {top, left, first, (top + kStageDepth - 1) / group_size - first + 1}));
      __syncthreads();
      cursor.move_to(first);
      tile->template with_decoder<Mode>(cursor, [&](auto decoder) {
        unroll<kStepsPerStage>([&](auto step) {
          const int group = (top + 16 * step) / group_size - first;
          decoder.enter(group);
          decoder.load(step);
          Operands operands = decoder.decode(step);
          const FragmentFloats scales =
              Mode::kScaleWeights ? FragmentFloats{1, 1, 1, 1}
                                  : decoder.accumulator_scales(group).times(decoder.kAccumulatorFactor);
          for (int i = 0; i < 4 * kFragments; ++i) {
            const int fragment = i / 4, lower = i / 2 % 2, half = i % 2, eighth = step % 2 * 2 + lower;
            const int row =
                Mode::kInterleaved ? 8 * (lane % 4) + 4 * half + eighth : 8 * eighth + 2 * (lane % 4) + half;
            const uint32_t pair = operands.at(fragment, lower);
            dense.set(top + step / 2 * kChunkDepth + row,
                      left + warp * kWarpColumns + column_of[lane / 4][fragment],
                      (half ? P::high(pair) : P::low(pair)) * scales.fragment[fragment] * factor);
          }
        });
      });
    }
  });
}

template <class T, class Scale, bool kScalesWeights, bool kInterleaved, class Layout>
void decode_by_tiles(const Layout& w, int group_size) {
  using Tile = WeightTile<Layout, kWarps, kInterleaved>;
  if constexpr ((Tile::kCanInterleave || !kInterleaved) &&
                (kScalesWeights || Tile::template kMostTokensScalingAccumulators<T> > 0)) {
    Dense dense{w.k, w.n};
    for (int left = 0; left < w.n; left += kWarps * kWarpColumns)
      decode_columns_from<DecodeMode<T, Scale, kScalesWeights, kInterleaved, kScalesWeights>>(w, group_size,
                                                                                              left, dense);
    dense.write(kInterleaved ? "interleaved" : "tile", !kScalesWeights ? "float32"
                                                       : kIsHalf<T>    ? "float16"
                                                                       : "bfloat16");
  }
}

template <class T, class Scale, class Layout>
void decode_in_every_way(const Layout& w, int group_size) {
  decode_by_columns<Scale, kIsHalf<T>>(w);
  decode_by_tiles<T, Scale, false, false>(w, group_size);
  decode_by_tiles<T, Scale, false, true>(w, group_size);
  decode_by_tiles<T, Scale, true, false>(w, group_size);
  decode_by_tiles<T, Scale, true, true>(w, group_size);
}

}  // namespace

int main() {
  const int k = read_int(), n = read_int(), group_size = read_int();
  const DType scale_dtype = read_int() ? DType::kBFloat16 : DType::kFloat16;
  const LAYOUT w = read_layout<LAYOUT>(k, n, group_size);
  const auto decode = [&](auto value, auto scale) {
    decode_in_every_way<decltype(value), decltype(scale)>(w, group_size);
  };
  if (scale_dtype == DType::kFloat16) decode(Half{}, Half{});
  with_matmul_types<LAYOUT::kTraits.scales.may_be_bfloat16>(DType::kBFloat16, scale_dtype, decode);
}
