#include "layouts/awq_gemv_fast_tile.cuh"
#include "matmul/wgmma.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kWgmma>(const Matmul<AwqGemvFast>&, const Device&, Stream);

}  // namespace awq
