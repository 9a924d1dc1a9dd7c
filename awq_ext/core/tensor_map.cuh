// Host side of the tensor memory accelerator.
#pragma once

#include <cuda.h>

#include "core/check.cuh"

namespace awq {

struct Extent {
  int columns, rows;
};

// Describes a row-major matrix of 16-bit elements, to be copied in boxes. A swizzled box is 64 or 128 bytes
// wide, and lands with each row's 16-byte vectors permuted as `swizzle` in layouts/weight_tile.cuh says.
inline CUtensorMap make_tensor_map(const void* base, Extent matrix, int64_t row_stride, Extent box,
                                   bool swizzled) {
  static const auto encode = [] {  // looked up at run time, so that the library loads without a driver
    void* function = nullptr;
    check_cuda(
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
        "find cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t size[] = {cuuint64_t(matrix.columns), cuuint64_t(matrix.rows)};
  const cuuint64_t stride_bytes[] = {cuuint64_t(row_stride) * 2};
  const cuuint32_t box_size[] = {cuuint32_t(box.columns), cuuint32_t(box.rows)}, step[] = {1, 1};
  const CUtensorMapSwizzle swizzle = !swizzled           ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : box.columns == 64 ? CU_TENSOR_MAP_SWIZZLE_128B
                                                         : CU_TENSOR_MAP_SWIZZLE_64B;
  CUtensorMap map;
  if (const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(base), size,
                                     stride_bytes, box_size, step, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                     CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    throw std::runtime_error("CUDA failed to encode a tensor map: driver error " + std::to_string(status));
  }
  return map;
}

}  // namespace awq
