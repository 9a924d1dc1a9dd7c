// y[m, n] = x[m, k] @ W[k, n] for packed W: the engine's interface. Plain C++.
#pragma once

#include "matmul/tiles.h"

namespace awq {

struct Problem {
  int m, k, n, group_size;  // n is a multiple of 8
  DType dtype;              // of x and y
  DType scale_dtype;        // fp16, or the same as dtype
  Format format = Format::kAwqGemm;
  int bits = 4;              // of the widest codes
  bool n_is_padded = false;  // the layout has fewer columns, and the rest of y is thrown away
  int experts = 0;           // of a grouped product, whose m counts slots
  int shared_weights = 0;    // how many differ, if the columns draw on the same few scales, as EXL2's do
};

// How a problem is cut up and run.
struct Plan {
  int tile_index = 0;
  int tile_tokens = 0;  // M spread evenly: the tensor memory accelerator is slow to fill rows past the end
  int tiles = 0;
  int whole_tiles = 0;    // before those: full waves, which a launch of their own does without a split
  int blocks = 0;         // per split; fewer than the tiles when each walks over several, more with sweepers
  int blocks_per_sm = 0;  // that shared memory was sized for
  int splits = 1;         // parts of K, summed in a fixed order
  int cluster = 0;        // splits that meet in shared memory, or 0 without clusters
  int stages = 0;         // in the shared-memory ring
  int stage_bytes = 0;
  int shared_bytes = 0;
  bool starts_early = false;  // by programmatic dependent launch
  int lead_stages = 0;        // still to be copied when a wgmma block lets the next kernel start

  const Tile& tile() const { return kTiles[tile_index]; }
  Plan of_whole_tiles(const Device& device) const {
    Plan whole = *this;
    whole.tiles = whole_tiles, whole.whole_tiles = 0, whole.blocks = device.sms * blocks_per_sm;
    whole.splits = 1, whole.cluster = 0;
    return whole;
  }

  // That the BLAS takes at a time: at most 64 MiB of W, once dense.
  int dense_columns(const Problem& p) const {
    return std::min({p.n, tile().columns, (1 << 25) / p.k / 256 * 256});
  }

  // Partial sums of each output. More than one meet in a workspace.
  int planes() const { return cluster ? splits / cluster : splits; }
  int64_t workspace_floats(const Problem& p) const {
    return planes() > 1 ? int64_t{planes()} * p.m * p.n : 0;
  }
};

// Every pointer is aligned to 16 bytes. So is every row of x, and zeros pad it to a multiple of that.
struct Buffers {
  const void* x;
  int64_t x_stride;  // in elements
  void* y;
  float* workspace;  // null unless the plan needs one; its contents on entry do not matter
};

template <class Layout>
struct Matmul {
  Problem problem;
  Plan plan;
  Layout weights;
  Buffers buffers;
};

// Defined in launch.cuh, and compiled once for each layout and main loop under instances/. It looks for
// the plan's tile from kTileIndex on.
template <MainLoop kLoop, class Layout, int kTileIndex = 0>
void launch_main_loop(const Matmul<Layout>& matmul, const Device& device, Stream stream);

void launch_sum_splits(const Problem& problem, const Plan& plan, const Buffers& buffers, const Device& device,
                       Stream stream);

// On any main loop but the BLAS, which only the bindings can reach.
template <class Layout>
void launch_matmul(const Matmul<Layout>& matmul, const Device& device, Stream stream) {
  if (matmul.plan.whole_tiles) {
    launch_matmul<Layout>(
        {matmul.problem, matmul.plan.of_whole_tiles(device), matmul.weights, matmul.buffers}, device, stream);
  }
  const MainLoop loop = matmul.plan.tile().loop;
  if (loop == MainLoop::kSimt) {
    launch_main_loop<MainLoop::kSimt>(matmul, device, stream);
  } else if constexpr (!kIsHip) {
    (loop == MainLoop::kMma ? launch_main_loop<MainLoop::kMma, Layout>
                            : launch_main_loop<MainLoop::kWgmma, Layout>)(matmul, device, stream);
  }
  if (matmul.buffers.workspace)
    launch_sum_splits(matmul.problem, matmul.plan, matmul.buffers, device, stream);
}

// out[:, j] = x[:, sources[j]], or zero if that is not a column of x. x is laid out as in Buffers.
struct Gather {
  const void* x;
  int64_t x_stride;
  const int* sources;  // finished long before any launch, so the kernel may read it early
  void* out;
  int m, k, width;  // the width of out is a multiple of 8
};

void launch_gather(const Gather& gather, const Device& device, Stream stream);

// A run of W's columns as a contiguous [k, count] matrix. Both ends are multiples of 8.
struct DenseColumns {
  void* data;
  DType dtype;
  int first, count;
};

template <class Layout>
void launch_dequantize(const Layout& weights, DType scale_dtype, const DenseColumns& dense,
                       const Device& device, Stream stream);

}  // namespace awq
