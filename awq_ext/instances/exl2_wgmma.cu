#include "layouts/exl2_tile.cuh"
#include "matmul/wgmma.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kWgmma>(const Matmul<Exl2>&, const Device&, Stream);

}  // namespace awq
