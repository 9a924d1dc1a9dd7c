#include "bindings/planner.h"

#include <array>
#include <map>

namespace awq {
namespace {

constexpr size_t kMostRemembered = 4096;  // a server sees a new M with every prompt

thread_local Override forced;
thread_local std::map<std::array<int, 11>, Plan> remembered;

}  // namespace

const Override& current_override() { return forced; }

void set_override(const Override& value) {
  forced = value;
  remembered.clear();
}

Plan plan_for(const Problem& p, const Device& device) {
  const std::array<int, 11> key{
      p.m,           p.k,    p.n,           p.group_size, int(p.dtype), int(p.scale_dtype),
      int(p.format), p.bits, p.n_is_padded, p.experts,    device.index};
  if (const auto found = remembered.find(key); found != remembered.end()) return found->second;
  if (remembered.size() >= kMostRemembered) remembered.clear();
  const Device card = forced.apply(device);
  const Plan plan = forced.candidate < 0 ? choose_plan(p, card, forced.loop)
                                         : candidate_plans(p, card, forced.loop).at(forced.candidate);
  return remembered[key] = plan;
}

}  // namespace awq
