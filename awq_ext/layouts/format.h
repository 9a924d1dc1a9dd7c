// The packed layouts, as the planner sees them. docs/format.md defines each.
#pragma once

#include "core/common.h"

namespace awq {

enum class Format { kAwqGemm, kAwqGemv, kAwqGemvFast, kGptq, kExl2 };
inline constexpr const char* kFormatNames[] = {"gemm", "gemv", "gemv_fast", "gptq", "exl2"};  // as in Python

// The tensor-core loops move through K one stage at a time, and decode it one chunk at a time.
inline constexpr int kStageDepth = 128;
inline constexpr int kChunkDepth = 32;
inline constexpr int kChunksPerStage = kStageDepth / kChunkDepth;
inline constexpr int kWarpColumns = 32;

AWQ_HOST_DEVICE constexpr int widest_bits(Format format) { return format == Format::kExl2 ? 8 : 4; }

// Shared memory for one stage of so many columns: their codes, and mostly their groups' parameters.
constexpr int weight_tile_bytes(Format format, int columns, int bits) {
  const int codes = columns * kStageDepth * bits / 8;
  switch (format) {
    case Format::kAwqGemvFast:
      return codes + kChunksPerStage * columns * 4;
    case Format::kAwqGemv:
      return codes;
    case Format::kExl2:
      return codes + 2048;
    case Format::kAwqGemm:
    case Format::kGptq:
      return codes + kChunksPerStage * columns * 5 / 2;
  }
  return 0;
}

// Shared memory outside the stages, for groups' parameters that arrive by another way.
AWQ_HOST_DEVICE constexpr int group_cursor_bytes(Format format, int columns) {
  return format == Format::kAwqGemv ? columns * 52 : 0;
}

}  // namespace awq
