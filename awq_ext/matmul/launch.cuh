// From a plan to a launch.
#pragma once

#include "core/launch.cuh"
#include "core/numeric.cuh"
#include "matmul/schedule.cuh"

namespace awq {

template <auto kKernel, class... Arguments>
void launch_planned(const Plan& plan, int threads, const Device& device, Stream stream,
                    const Arguments&... arguments) {
  launch<kKernel>({dim3(plan.blocks, plan.splits), threads, plan.shared_bytes, plan.cluster, plan.uses_pdl},
                  device, stream, arguments...);
}

// Each main loop specializes this with a `template <class C> static void launch(matmul, device, stream)`.
template <MainLoop kLoop, bool kElastic = false>
struct Launcher;

template <class Layout, int kTileIndex>
void launch_tile(const Matmul<Layout>& matmul, const Device& device, Stream stream) {
  const Problem& p = matmul.problem;
  with_matmul_types<Layout::kTraits.scales.may_be_bfloat16>(
      p.dtype, p.scale_dtype, [&](auto value, auto scale) {
        using C = Config<Layout, decltype(value), decltype(scale), kTileIndex>;
        Launcher<C::kLoop, C::kElastic>::template launch<C>(matmul, device, stream);
      });
}

// Compiles a main loop's tiles: either those that are only for older GPUs, or the others.
template <class Layout, MainLoop kLoop, bool kForOlderGpus, int kTileIndex = 0>
bool instantiate() {
  if constexpr (kTileIndex < kTileCount) {
    constexpr Tile kTile = kTiles[kTileIndex];
    if constexpr (kTile.is_compiled_for(kLoop, Layout::kTraits, FormTraits<Layout>::kForm) &&
                  kTile.is_for_older_gpus() == kForOlderGpus)
      Kernels<Layout>::of_tile[kTileIndex] = launch_tile<Layout, kTileIndex>;
    instantiate<Layout, kLoop, kForOlderGpus, kTileIndex + 1>();
  }
  return true;
}

}  // namespace awq
