#include "layouts/awq_gemv_tile.cuh"
#include "matmul/wgmma.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kWgmma>(const Matmul<AwqGemv>&, const Device&, Stream);

}  // namespace awq
