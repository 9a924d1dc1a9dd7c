#include "layouts/gptq_reader.cuh"
#include "matmul/dequantize.cuh"
#include "matmul/simt.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kSimt>(const Matmul<Gptq>&, const Device&, Stream);
template void launch_dequantize(const Gptq&, DType, const DenseColumns&, const Device&, Stream);

}  // namespace awq
