#include "layouts/gptq_reader.cuh"
#include "matmul/simt.cuh"

namespace awq {

template void launch_main_loop<MainLoop::kSimt>(const Matmul<Gptq>&, const Device&, Stream);

}  // namespace awq
