#include "layouts/exl2_tile.cuh"
#include "matmul/mma.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kMma>(const Matmul<Exl2>&, const Device&, Stream);

}  // namespace awq
