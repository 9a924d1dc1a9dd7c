// The plan for a call: the planner's choice, remembered, or what the calling thread has forced.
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

Plan plan_for(const Problem& problem, const Device& device);

}  // namespace awq
