#include "layouts/awq_gemm_tile.cuh"
#include "matmul/mma.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kMma>(const Matmul<Experts<AwqGemm>>&, const Device&, Stream);

}  // namespace awq
