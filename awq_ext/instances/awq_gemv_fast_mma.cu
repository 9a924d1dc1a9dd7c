#include "layouts/awq_gemv_fast_tile.cuh"
#include "matmul/mma.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kMma>(const Matmul<AwqGemvFast>&, const Device&, Stream);

}  // namespace awq
