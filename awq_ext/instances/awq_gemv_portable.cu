#include "layouts/awq_gemv_reader.cuh"
#include "matmul/dequantize.cuh"
#include "matmul/simt.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kSimt>(const Matmul<AwqGemv>&, const Device&, Stream);
template void launch_dequantize(const AwqGemv&, DType, const DenseColumns&, const Device&, Stream);

}  // namespace awq
