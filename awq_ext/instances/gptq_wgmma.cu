#include "layouts/gptq_tile.cuh"
#include "matmul/wgmma.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kWgmma>(const Matmul<Gptq>&, const Device&, Stream);

}  // namespace awq
