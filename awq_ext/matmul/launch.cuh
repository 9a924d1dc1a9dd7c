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

template <MainLoop kLoop, class Layout, int kTileIndex = 0>
void launch_tile(const Matmul<Layout>& matmul, const Device& device, Stream stream) {
  if constexpr (kTileIndex == kTileCount) {
    throw std::logic_error("the plan's tile belongs to another main loop");
  } else if (matmul.plan.tile_index != kTileIndex) {
    launch_tile<kLoop, Layout, kTileIndex + 1>(matmul, device, stream);
  } else if constexpr (kTiles[kTileIndex].loop == kLoop && kTiles[kTileIndex].suits(Layout::kFormat) &&
                       (kTiles[kTileIndex].can_route() || !ExpertTraits<Layout>::kRouted)) {
    const Problem& p = matmul.problem;
    with_matmul_types<Layout::kFormat != Format::kExl2>(p.dtype, p.scale_dtype, [&](auto value, auto scale) {
      Launcher<kLoop>::template launch<Config<Layout, decltype(value), decltype(scale), kTileIndex>>(
          matmul, device, stream);
    });
  }
}

template <MainLoop kLoop, class Layout>
void launch_main_loop(const Matmul<Layout>& matmul, const Device& device, Stream stream) {
  launch_tile<kLoop>(matmul, device, stream);
}

}  // namespace awq
