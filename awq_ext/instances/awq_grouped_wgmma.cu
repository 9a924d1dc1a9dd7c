#include "layouts/awq_gemm_tile.cuh"
#include "matmul/wgmma.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kWgmma>(const Matmul<Experts<AwqGemm>>&, const Device&, Stream);

}  // namespace awq
