// The plan for a call: what the calling thread has forced, or else the tuning table's or the planner's
// choice.
#pragma once

#include "matmul/plan.h"

namespace awq {

struct Override {
  std::optional<MainLoop> loop;
  int candidate = -1;      // an index into candidate_plans, or -1 to let the planner choose
  bool as_ampere = false;  // no wgmma, clusters or dependent launch

  Device apply(Device device) const {
    if (as_ampere) device.has_wgmma = device.has_clusters = device.has_dependent_launch = false;
    return device;
  }
};

const Override& current_override();
void set_override(const Override& value);

// Gives an index into candidate_plans, or -1 to let the planner choose. Each thread asks once per problem.
using Advisor = int (*)(const Problem& problem, int device_index);

// For all threads, which forget their plans.
void set_advisor(Advisor advisor);

Plan plan_for(const Problem& problem, const Device& device);

// Of a problem with 16-bit x. Never while a main loop that takes no FP8 is forced.
bool is_faster_in_fp8(const Problem& problem, const Device& device);

}  // namespace awq
