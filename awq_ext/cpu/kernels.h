// What the CPU's kernels offer. kernels.cpp is compiled once for each instruction set, and chosen at run
// time.
#pragma once

#include <cstdint>

namespace awq::cpu {

// Contiguous, checked tensors, as docs/reference/format.md defines them.
struct Matrix {
  const void* codes;
  const void* scales;
  const void* extra;   // qzeros, EXL2's chunks, or a tiled layout's column scales
  int64_t code_rows;   // the first size of `codes`
  int64_t scale_rows;  // and the first two of `scales`
  int64_t scale_stride;
  int64_t k, n, group_size;
  bool has_bfloat16_scales;
};

// x is staged as floats [blocks, rows, kBlock], with zeros past K.
inline constexpr int kBlock = 128;

// A strip is as many neighbouring columns as a kernel decodes at once. The last one overlaps the one before.
struct Strips {
  int64_t first_column, count;
};

struct Kernel {
  const char *layout, *instruction_set;
  int width;         // of a strip
  int interleave;    // column c of a strip lies at c % interleave * (width / interleave) + c / interleave
  int row_multiple;  // of K, and of the size of a group that is not the only one
  bool is_tiled;     // so that it pads K, and has column scales
  // sums [rows, strips.count, width] += x @ W, without the column scales.
  void (*accumulate)(const Matrix&, Strips, const float* x, int rows, float* sums);
  // Fills one block of the rows of dense [K, strips.count * width] with W, in order and rounded to bfloat16.
  // Only 4-bit integers have it: other matrices may hold too few distinct weights for the roundings to
  // average out.
  void (*expand)(const Matrix&, Strips, int first_row, uint16_t* dense);
};

// A run of positions in one head's keys or values. 16 divides `size`.
struct Context {
  const uint16_t* first;
  int64_t stride, count, size;
  bool is_bfloat16;
};

struct InstructionSet {
  const Kernel* matmuls;  // up to one with a null layout
  void (*score)(const Context& keys, const float* query, float* scores);
  void (*mix)(const Context& values, const float* weights, float* sums);  // adds to the sums
};

extern const InstructionSet kernels_baseline, kernels_avx2, kernels_avx512;

}  // namespace awq::cpu
