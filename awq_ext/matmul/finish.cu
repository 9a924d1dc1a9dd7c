// Takes the BLAS's accumulators through the fusion into y.
#include "matmul/output.cuh"
#include "ops/items.cuh"

namespace awq {
namespace {

template <class T>
__global__ __launch_bounds__(kItemsPerBlock) void finish_kernel(const Problem p, const Buffers buffers,
                                                                const BlasPart part) {
  Item item;
  const int across = part.columns / 8, octet = item.take(across);
  const int64_t down = item.outermost();
  ptx::wait_for_previous_kernel();
  if (down >= part.rows) return;
  const int column = part.left + 8 * octet;
  Octet sums = reinterpret_cast<const Octet*>(part.accumulators)[down * across + octet];
  for (int j = 0; part.column_scales && j < 8; ++j) sums.value[j] *= part.column_scales[column + j];
  store_octet<T>(p, buffers, part.top + down, column, sums);
}

}  // namespace

void launch_finish(const Problem& problem, const Buffers& buffers, const BlasPart& part, const Device& device,
                   Stream stream) {
  const int64_t octets = int64_t{part.rows} * (part.columns / 8);
  if (problem.dtype == DType::kFloat16)
    return launch_items<finish_kernel<Half>>(octets, device, stream, problem, buffers, part);
  launch_items<finish_kernel<BFloat16>>(octets, device, stream, problem, buffers, part);
}

}  // namespace awq
