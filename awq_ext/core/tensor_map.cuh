// Host side of the tensor memory accelerator.
#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>

#include "core/check.cuh"

namespace awq {

// In 16-bit elements. The first axis is contiguous.
struct Axis {
  int size, box;
  int64_t stride = 1;
};

// Describes an array to be copied in boxes. A swizzled box is 64 or 128 bytes wide, and lands with each row's
// 16-byte vectors permuted as `swizzle` in decode/weight_tile.cuh says.
inline CUtensorMap make_tensor_map(const void* base, std::initializer_list<Axis> axes, bool swizzled) {
  static const auto encode = [] {  // looked up at run time, so that the library loads without a driver
    void* function = nullptr;
    check_cuda(
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
        "find cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t size[3], stride_bytes[3];
  cuuint32_t box[3], rank = 0;
  const cuuint32_t step[] = {1, 1, 1};
  for (const Axis& axis : axes)
    size[rank] = axis.size, box[rank] = axis.box, stride_bytes[rank++] = 2 * axis.stride;
  const CUtensorMapSwizzle swizzle = !swizzled      ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : box[0] == 64 ? CU_TENSOR_MAP_SWIZZLE_128B
                                                    : CU_TENSOR_MAP_SWIZZLE_64B;
  CUtensorMap map;
  if (const CUresult status =
          encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(base), size, stride_bytes + 1,
                 box, step, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    throw std::runtime_error("CUDA failed to encode a tensor map: driver error " + std::to_string(status));
  }
  return map;
}

}  // namespace awq
