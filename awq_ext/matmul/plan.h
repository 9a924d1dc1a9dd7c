// Chooses how to run a problem on a GPU. Pure host functions, so any GPU's choices can be tested anywhere.
#pragma once

#include <optional>
#include <vector>

#include "matmul/matmul.h"

namespace awq {

// Tensor cores truncate as they add, and over a longer K the bias would pass the promised error.
inline constexpr int kMaxTensorCoreDepth = 1 << 17;

inline constexpr MainLoop kFastestFirst[] = {MainLoop::kWgmma, MainLoop::kMma, MainLoop::kSimt,
                                             MainLoop::kBlas};

const char* name_of(MainLoop loop);

// Why `loop` cannot run the problem on this device, or null if it can.
const char* obstacle(MainLoop loop, const Problem& problem, const Device& device);

// Every valid plan on `loop`, or else on the fastest loop that can run it accurately, where the two portable
// ones count as one. Throws if `loop` cannot.
std::vector<Plan> candidate_plans(const Problem& problem, const Device& device, std::optional<MainLoop> loop);

// The candidate with the lowest estimated time.
Plan choose_plan(const Problem& problem, const Device& device, std::optional<MainLoop> loop);

// Whether a problem with 16-bit x would take less time with x rounded to FP8, the rounding included.
bool gains_from_fp8(const Problem& problem, const Device& device);

// With so many blocks on each SM.
int tiles_at_once(const Plan& plan, const Device& device, int blocks_per_sm);

// The launch that does a plan's whole_tiles.
Plan plan_of_whole_tiles(const Problem& problem, const Plan& plan, const Device& device);

int64_t workspace_floats(const Problem& problem, const Plan& plan);

// That the BLAS takes at a time: at most 64 MiB of W, once dense.
int dense_columns(const Problem& problem, const Plan& plan);

}  // namespace awq
