#include "layouts/awq_gemv_tile.cuh"
#include "matmul/mma.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kMma>(const Matmul<AwqGemv>&, const Device&, Stream);

}  // namespace awq
