// y = x @ W on the CPU, around a kernel: staging x, sharing the strips among threads, and the epilogue.
#pragma once

#include <string_view>

#include "cpu/kernels.h"
#include "cpu/operands.h"

namespace awq::cpu {

enum class Gate { kNone, kSilu, kGeluTanh };

// y shares no memory with the others.
struct Operands {
  View y, x, bias, residual;
  Gate gate;
  int64_t m, x_width;
  const int32_t* sources;  // the column of x that each row of W meets, or null
};

// The widest that takes the matrix, up to that place in `usable_sets`, or null.
const Kernel* find_kernel(std::string_view layout, const Matrix&, int widest);

void multiply(const Kernel&, const Matrix&, const Operands&);

// Columns of W as bfloat16 [K, count], where `count` is a multiple of the kernel's width.
void expand(const Kernel&, const Matrix&, int64_t first_column, int64_t count, uint16_t* dense);

}  // namespace awq::cpu
