// y[m, n] = x[m, k] @ W[k, n] for packed W: what its kernels are given. Plain C++. Every kernel includes
// this, so the planner's rules belong in plan.h.
#pragma once

#include "matmul/tiles.h"

namespace awq {

struct Problem {
  int m, k, n, group_size;               // n is a multiple of 8
  DType dtype;                           // of x and y
  DType scale_dtype;                     // fp16, or the same as dtype
  const LayoutTraits* layout = nullptr;  // on the host
  int bits = 4;                          // of the widest codes
  bool n_is_padded = false;              // the layout has fewer columns, and the rest of y is thrown away
  int experts = 0;                       // of a grouped GEMM, whose m counts slots
  int shared_weights = 0;  // how many differ, if the columns draw on the same few scales, as EXL2's do
  bool has_fp8_x = false;  // `dtype` is then y's alone

  Form form() const { return experts ? Form::kGrouped : has_fp8_x ? Form::kFp8Activations : Form::kDense; }
};

// How many quantization groups one stage can touch. Groups are whole chunks, or else there is only one.
AWQ_HOST_DEVICE int groups_per_stage(const Problem& p) {
  if (p.group_size >= p.k || p.group_size % kStageDepth == 0) return 1;
  return p.group_size == kChunkDepth ? kChunksPerStage : 2;
}

// How many chunks in a row always have one group, if they start at a multiple of that.
AWQ_HOST_DEVICE int chunks_per_run(const Problem& p) {
  return groups_per_stage(p) == 1 ? kChunksPerStage : p.group_size % (2 * kChunkDepth) == 0 ? 2 : 1;
}

// How a problem is cut up and run.
struct Plan {
  int tile_index = 0;
  int tile_tokens = 0;  // M spread evenly: the tensor memory accelerator is slow to fill rows past the end
  int depth = 0;        // stages of K
  unsigned depth_reciprocal = 0;  // 2^32 / depth, rounded up; a division would cost a wgmma kernel registers
  int tiles = 0;
  int whole_tiles = 0;     // before those: full waves, which a launch of their own does without a split
  int streamed_tiles = 0;  // the first so many tiles, whose stages are dealt evenly to all blocks (stream-K)
  int run_stages = 0;      // of those for each block, or else of K for each split
  int longer_runs = 0;     // the first so many runs have a stage more
  int blocks = 0;          // per split; fewer than the tiles when each walks over several, more with sweepers
  int blocks_per_sm = 0;   // that shared memory was sized for
  int splits = 1;          // parts of K, summed in a fixed order
  int cluster = 0;         // splits that meet in shared memory, or 0 without clusters
  int stages = 0;          // in the shared-memory ring
  int stage_bytes = 0;
  int shared_bytes = 0;
  bool uses_pdl = false;          // programmatic dependent launch
  int stages_before_trigger = 0;  // that a wgmma block copies before it lets the next kernel start
  int prefetch_stages = 0;  // that a wgmma block asks of L2, one by one, while the previous kernel still runs
  int prefetch_cycles = 0;  // between two of those: about the memory's time for a stage
  int ramp_stages = -1;     // that a wgmma block asks for before its first has landed, or -1 for all

  AWQ_HOST_DEVICE int run_begin(int run) const {
    return run * run_stages + (run < longer_runs ? run : longer_runs);
  }
  const Tile& tile() const { return kTiles[tile_index]; }
  // Whether its blocks set flags in a workspace.
  bool needs_stamp() const { return streamed_tiles || (tile().is_elastic() && tiles > blocks); }
  // Split-K partials of each output. More than one meet in a workspace.
  int partials() const { return cluster ? splits / cluster : splits; }
};

// Each even column of the GEMM is a gate, whose activation multiplies the next column. y is half as wide.
enum class Gate { kNone, kSilu, kGeluTanh };

// What is done to the fp32 accumulators before they are rounded. Null pointers are skipped.
struct Fusion {
  const void* bias = nullptr;      // [n], of y's type
  const void* residual = nullptr;  // laid out as y; never with a gate
  Gate gate = Gate::kNone;

  AWQ_HOST_DEVICE bool is_empty() const { return !bias && !residual && gate == Gate::kNone; }
};

// Every pointer is aligned to 16 bytes. So is every row of x, and zeros pad it to a multiple of that.
struct Buffers {
  const void* x;
  int64_t x_stride;  // in elements
  void* y;
  float* workspace;  // null unless the plan needs one; its contents on entry do not matter
  Fusion fusion = {};
  uint64_t stamp = 0;  // that the workspace's flags are set to; no memory holds it
};

template <class Layout>
struct Matmul {
  Problem problem;
  Plan plan;
  Layout weights;
  Buffers buffers;
};

void launch_split_k_reduction(const Problem& problem, const Plan& plan, const Buffers& buffers,
                              const Device& device, Stream stream);

// A part of the GEMM's result, with its accumulators as a contiguous matrix. Columns come in multiples of 8.
struct BlasPart {
  const float* accumulators;
  int top, rows, left, columns;
  const float* column_scales;  // of all N, if the weights were dequantized without them
};

void launch_finish(const Problem& problem, const Buffers& buffers, const BlasPart& part, const Device& device,
                   Stream stream);

// out[:, j] = x[:, sources[j]], or zero if that is not a column of x. x is laid out as in Buffers.
struct Gather {
  const void* x;
  int64_t x_stride;
  const int* sources;  // finished long before any launch, so the kernel may read it early
  void* out;
  int m, k, width;  // the width of out is a multiple of 8
};

void launch_gather(const Gather& gather, const Device& device, Stream stream);

// Rounds x to FP8, with a scale for each token. The codes are those of x[:, sources], or of x without them.
struct TokenQuantization {
  Gather gather;  // without sources its width is k; zeros pad the codes to whole stages
  float* scales;
  DType dtype;
  bool has_words_along_k;  // as the layout's packing says, which decides the order within a chunk
};

void launch_quantize_tokens(const TokenQuantization& quantization, const Device& device, Stream stream);

// A run of W's columns as a contiguous [k, count] matrix. Both ends are multiples of 8.
struct DenseColumns {
  void* data;
  DType dtype;
  int first, count;
};

// The build compiles each layout's kernels in several files, or leaves some out. Those that it has enter
// themselves here as the library loads.
template <class Layout>
struct Kernels {
  static inline void (*of_tile[kTileCount])(const Matmul<Layout>&, const Device&, Stream) = {};
  static inline void (*dequantize)(const Layout&, DType scale_dtype, const DenseColumns&, const Device&,
                                   Stream) = nullptr;
};

}  // namespace awq
