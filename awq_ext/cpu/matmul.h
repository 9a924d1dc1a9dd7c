// y = x @ W on the CPU, around a kernel: staging x, sharing the strips among threads, and the epilogue.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "cpu/kernels.h"

namespace awq::cpu {

enum class Float { kHalf, kBFloat16, kSingle };
enum class Gate { kNone, kSilu, kGeluTanh };

// A tensor of two axes, with any strides. Its data is null if it is absent.
struct Rows {
  void* data;
  Float type;
  int64_t row_stride, column_stride;
};

// y shares no memory with the others, unless it is one row and shares it with x.
struct Operands {
  Rows y, x, bias, residual;
  Gate gate;
  int64_t m, x_width;
  const int32_t* sources;  // the column of x that each row of W meets, or null
};

// The widest that this CPU can run and that takes the matrix, or null. `most` caps the instruction set.
const Kernel* find_kernel(std::string_view layout, const Matrix&, int most);

// Of those that this CPU can run, the narrowest first.
std::vector<const char*> instruction_sets();

bool multiplies_bfloat16();

void multiply(const Kernel&, const Matrix&, const Operands&);

// Columns of W as bfloat16 [K, count], where `count` is a multiple of the kernel's width.
void expand(const Kernel&, const Matrix&, int64_t first_column, int64_t count, uint16_t* dense);

// The module defines this, on torch's threads. Ranges that are shorter than `grain` are not worth a thread.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t begin, int64_t end)>& body);

}  // namespace awq::cpu
