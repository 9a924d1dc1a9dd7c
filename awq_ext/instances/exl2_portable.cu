#include "layouts/exl2_reader.cuh"
#include "matmul/simt.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kSimt>(const Matmul<Exl2>&, const Device&, Stream);

}  // namespace awq
