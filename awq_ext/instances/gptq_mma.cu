#include "layouts/gptq_tile.cuh"
#include "matmul/mma.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kMma>(const Matmul<Gptq>&, const Device&, Stream);

}  // namespace awq
