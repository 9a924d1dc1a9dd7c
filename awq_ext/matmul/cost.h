#pragma once

#include "matmul/matmul.h"

namespace awq {

// A plan's rough time in microseconds: good for ranking the plans of one main loop, and for nothing else.
double estimate_time(const Problem& problem, const Plan& plan, const Device& device);

// The same, for the wgmma loop without experts.
double estimate_wgmma_time(const Problem& problem, const Plan& plan, const Device& device);

// The estimates for FP8 x are true times. This brings one for 16-bit x to their scale.
double on_the_scale_of_fp8(double wgmma_time);

// And for an elastic tile.
double estimate_elastic_time(const Problem& problem, const Plan& plan, const Device& device);

// How many experts have slots, under a uniformly random routing.
double active_experts(const Problem& problem);

}  // namespace awq
