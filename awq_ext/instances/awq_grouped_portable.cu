#include "layouts/awq_gemm_reader.cuh"
#include "matmul/simt.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kSimt>(const Matmul<Experts<AwqGemm>>&, const Device&, Stream);

}  // namespace awq
