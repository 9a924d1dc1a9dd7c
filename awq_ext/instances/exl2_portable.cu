#include "layouts/exl2_reader.cuh"
#include "matmul/dequantize.cuh"
#include "matmul/simt.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kSimt>(const Matmul<Exl2>&, const Device&, Stream);
template void launch_dequantize(const Exl2&, DType, const DenseColumns&, const Device&, Stream);

}  // namespace awq
