#include "layouts/awq_gemv_fast_reader.cuh"
#include "matmul/dequantize.cuh"
#include "matmul/simt.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kSimt>(const Matmul<AwqGemvFast>&, const Device&, Stream);
template void launch_dequantize(const AwqGemvFast&, DType, const DenseColumns&, const Device&, Stream);

}  // namespace awq
