// Chooses how to run a problem on a card. Pure host functions, so any card's choices can be tested anywhere.
#pragma once

#include <optional>
#include <vector>

#include "matmul/matmul.h"

namespace awq {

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

}  // namespace awq
