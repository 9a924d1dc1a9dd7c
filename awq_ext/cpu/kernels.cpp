// The loops that every layout shares. AWQ_KERNELS names this instruction set's table.
//
// A decoder gives a strip's weights as exact floats, in `kVectors` vectors a row: `decode` calls
// `sink(row - first_row, vector, weights)` once for each, in any order. `kSweep` is how many rows of a strip
// to read before the next strip, for the memory's sake. One that cannot decode fewer than kBlock rows gives
// them all.
#include "cpu/kernels.h"

#include "cpu/context_sweep.h"
#include "cpu/exl2_decoder.h"
#include "cpu/int4_decoders.h"
#include "cpu/tiled_decoders.h"

namespace awq::cpu {
namespace {

// A tile of 6 by 2 vectors leaves three of 16 registers for its operands.
constexpr int kTileRows = 6, kTileVectors = 2, kTileWidth = kTileVectors * kLanes;

template <class Decoder>
constexpr int kWidth = Decoder::kVectors * kLanes;

template <class Decoder>
int64_t column_of(const Matrix& matrix, Strips strips, int64_t strip) {
  return least(strips.first_column + strip * kWidth<Decoder>, matrix.n - kWidth<Decoder>);
}

// One row of x meets the weights while they are still in registers.
template <class Decoder>
void accumulate_row(const Matrix& matrix, Strips strips, const float* x, float* sums) {
  for (int first_row = 0; first_row < matrix.k; first_row += Decoder::kSweep) {
    const int depth = int(least(Decoder::kSweep, matrix.k - first_row));
    for (int64_t strip = 0; strip < strips.count; ++strip) {
      Floats totals[Decoder::kVectors] = {};
      Decoder::decode(matrix, column_of<Decoder>(matrix, strips, strip), first_row, depth,
                      [&](int row, auto vector, Floats weights)
                          AWQ_INLINE { totals[vector] += weights * x[first_row + row]; });
      unroll<Decoder::kVectors>([&](auto vector) AWQ_INLINE {
        float* own = sums + strip * kWidth<Decoder> + vector * kLanes;
        store(own, load<Floats>(own) + totals[vector]);
      });
    }
  }
}

using Panel = Floats[kBlock][kTileVectors];

template <class Decoder>
__attribute__((noinline)) void fill_panels(const Matrix& matrix, int64_t column, int first_row, int depth,
                                           Panel* __restrict panels) {
  Decoder::decode(matrix, column, first_row, depth, [&](int row, auto vector, Floats weights) AWQ_INLINE {
    panels[vector / kTileVectors][row][vector % kTileVectors] = weights;
  });
}

template <int kRows>
AWQ_INLINE inline void multiply_tile(const Panel& panel, int depth, const float* x, float* sums,
                                     int64_t stride) {
  Floats totals[kRows][kTileVectors] = {};
#pragma GCC unroll 4
  for (int k = 0; k < depth; ++k) {
    unroll<kRows>([&](auto row) AWQ_INLINE {
      unroll<kTileVectors>([&](auto vector)
                               AWQ_INLINE { totals[row][vector] += panel[k][vector] * x[row * kBlock + k]; });
    });
  }
  unroll<kRows * kTileVectors>([&](auto index) AWQ_INLINE {
    float* own = sums + index / kTileVectors * stride + index % kTileVectors * kLanes;
    store(own, load<Floats>(own) + totals[index / kTileVectors][index % kTileVectors]);
  });
}

__attribute__((noinline)) void multiply_panel(const Panel& panel, int depth, const float* x, int rows,
                                              float* sums, int64_t stride) {
  for (; rows > kTileRows; rows -= kTileRows, x += kTileRows * kBlock, sums += kTileRows * stride) {
    multiply_tile<kTileRows>(panel, depth, x, sums, stride);
  }
  unroll<kTileRows>([&](auto less_one) AWQ_INLINE {
    if (rows == less_one + 1) multiply_tile<less_one + 1>(panel, depth, x, sums, stride);
  });
}

// More rows share the decoding, through panels that stay in the cache.
template <class Decoder>
void accumulate(const Matrix& matrix, Strips strips, const float* x, int rows, float* sums) {
  if (rows == 1) return accumulate_row<Decoder>(matrix, strips, x, sums);
  const int sweep = rows > 2 * kTileRows ? kBlock : int(least(Decoder::kSweep, kBlock));
  Panel panels[Decoder::kVectors / kTileVectors];
  for (int first_row = 0; first_row < matrix.k; first_row += sweep) {
    const int depth = int(least(sweep, matrix.k - first_row));
    const float* block = x + int64_t(first_row / kBlock) * rows * kBlock + first_row % kBlock;
    for (int64_t strip = 0; strip < strips.count; ++strip) {
      fill_panels<Decoder>(matrix, column_of<Decoder>(matrix, strips, strip), first_row, depth, panels);
      float* own = sums + strip * kWidth<Decoder>;
      for (const Panel& panel : panels) {
        multiply_panel(panel, depth, block, rows, own, strips.count * kWidth<Decoder>);
        own += kTileWidth;
      }
    }
  }
}

template <class Decoder>
void expand(const Matrix& matrix, Strips strips, int block_row, uint16_t* dense) {
  constexpr int kVectors = Decoder::kVectors, kSweep = least(Decoder::kSweep, kBlock);
  Panel panels[kVectors / kTileVectors];
  for (int first_row = block_row; first_row < least(block_row + kBlock, matrix.k); first_row += kSweep) {
    const int depth = int(least(kSweep, matrix.k - first_row));
    for (int64_t strip = 0; strip < strips.count; ++strip) {
      fill_panels<Decoder>(matrix, column_of<Decoder>(matrix, strips, strip), first_row, depth, panels);
      for (int row = 0; row < depth; ++row) {
        Floats weights[kVectors];
        unroll<kVectors>([&](auto vector) AWQ_INLINE {
          weights[vector] = panels[vector / kTileVectors][row][vector % kTileVectors];
        });
        store_bfloat16<kVectors, Decoder::kInterleave>(
            dense + ((first_row + row) * strips.count + strip) * kWidth<Decoder>, weights);
      }
    }
  }
}

template <class Decoder>
constexpr Kernel kernel(const char* layout, decltype(Kernel::expand) expand = nullptr) {
  constexpr bool kIsTiled = requires { Decoder::kIsTiled; };
  return {layout,   kInstructionSet,     kWidth<Decoder>, Decoder::kInterleave, Decoder::kRowMultiple,
          kIsTiled, accumulate<Decoder>, expand};
}

template <class Decoder>
constexpr Kernel int4_kernel(const char* layout) {
  return kernel<Decoder>(layout, expand<Decoder>);
}

constexpr Kernel kMatmuls[] = {
    int4_kernel<AwqGemm>("gemm"),
    int4_kernel<AlongRows<GemvPacking>>("gemv"),
    int4_kernel<AlongRows<GemvFastPacking>>("gemv_fast"),
    int4_kernel<Gptq>("gptq"),
    kernel<Exl2>("exl2"),
    kernel<Tiled<Integers<8>>>("int8"),
    kernel<Tiled<Integers<3>>>("int3"),
    kernel<Tiled<Integers<2>>>("int2"),
    kernel<Tiled<Fp8>>("fp8"),
    kernel<Tiled<Fp4<32>>>("mxfp4"),
    kernel<Tiled<Fp4<16>>>("nvfp4"),
    {},
};

}  // namespace

constinit const InstructionSet AWQ_KERNELS{kMatmuls, score, mix};

}  // namespace awq::cpu
