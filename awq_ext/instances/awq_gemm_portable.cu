#include "layouts/awq_gemm_reader.cuh"
#include "matmul/dequantize.cuh"
#include "matmul/simt.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kSimt>(const Matmul<AwqGemm>&, const Device&, Stream);
template void launch_dequantize(const AwqGemm&, DType, const DenseColumns&, const Device&, Stream);

}  // namespace awq
