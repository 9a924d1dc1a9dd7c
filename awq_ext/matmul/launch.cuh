// From a plan to a launch.
#pragma once

#include <stdexcept>

#include "core/launch.cuh"
#include "core/numeric.cuh"
#include "matmul/schedule.cuh"

namespace awq {

template <auto kKernel, class... Arguments>
void launch_planned(const Plan& plan, int threads, const Device& device, Stream stream,
                    const Arguments&... arguments) {
  launch<kKernel>(
      {dim3(plan.blocks, plan.splits), threads, plan.shared_bytes, plan.cluster, plan.starts_early}, device,
      stream, arguments...);
}

// Each main loop specializes this with a `template <class C> static void launch(matmul, device, stream)`.
template <MainLoop kLoop>
struct Launcher;

template <MainLoop kLoop, class Layout, int kTileIndex>
void launch_main_loop(const Matmul<Layout>& matmul, const Device& device, Stream stream) {
  if constexpr (kTileIndex == kTileCount) {
    throw std::logic_error("the plan's tile is not compiled for this main loop and layout");
  } else {
    if constexpr (kTiles[kTileIndex].is_compiled_for(kLoop, Layout::kFormat, ExpertTraits<Layout>::kRouted)) {
      const Problem& p = matmul.problem;
      const auto launch_with = [&](auto value, auto scale) {
        using C = Config<Layout, decltype(value), decltype(scale), kTileIndex>;
        Launcher<kLoop>::template launch<C>(matmul, device, stream);
      };
      if (matmul.plan.tile_index == kTileIndex)
        return with_matmul_types<Layout::kFormat != Format::kExl2>(p.dtype, p.scale_dtype, launch_with);
    }
    launch_main_loop<kLoop, Layout, kTileIndex + 1>(matmul, device, stream);
  }
}

}  // namespace awq
