#include "bindings/planner.h"

#include <array>
#include <atomic>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

namespace awq {
namespace {

constexpr size_t kMostRemembered = 4096;  // a server sees a new M with every prompt

std::atomic<Advisor> advisor{nullptr};
std::atomic<int> advisor_changes{0};

thread_local int changes_seen = 0;
thread_local Override forced;
using Key = std::array<intptr_t, 13>;
thread_local std::map<Key, Plan> remembered;
thread_local std::map<Key, bool> remembered_gains;

template <class Answer, class Decide>
Answer recalled(std::map<Key, Answer>& memory, const Problem& p, const Device& device, Decide decide) {
  const Key key{p.m,
                p.k,
                p.n,
                p.group_size,
                int(p.dtype),
                int(p.scale_dtype),
                reinterpret_cast<intptr_t>(p.layout),
                p.bits,
                p.n_is_padded,
                p.experts,
                p.shared_weights,
                p.has_fp8_x,
                device.index};
  if (const auto found = memory.find(key); found != memory.end()) return found->second;
  if (memory.size() >= kMostRemembered) memory.clear();
  const Answer answer = decide(p, device);
  return memory[key] = answer;
}

Plan decide(const Problem& p, const Device& device) {
  int candidate = forced.candidate;
  const bool is_free = candidate < 0 && !forced.loop && !forced.as_ampere;
  if (const Advisor ask = advisor; ask && is_free && !p.n_is_padded) candidate = ask(p, device.index);
  const Device gpu = forced.apply(device);
  if (candidate < 0) return choose_plan(p, gpu, forced.loop);
  const std::vector<Plan> plans = candidate_plans(p, gpu, forced.loop);
  if (size_t(candidate) >= plans.size()) {
    throw std::invalid_argument("solution " + std::to_string(candidate) +
                                " was forced, but this problem has solutions 0 to " +
                                std::to_string(plans.size() - 1));
  }
  return plans[candidate];
}

}  // namespace

const Override& current_override() { return forced; }

void set_override(const Override& value) {
  forced = value;
  remembered.clear();
}

void set_advisor(Advisor value) {
  advisor = value;
  ++advisor_changes;
}

Plan plan_for(const Problem& p, const Device& device) {
  if (const int changes = advisor_changes; std::exchange(changes_seen, changes) != changes)
    remembered.clear();
  return recalled(remembered, p, device, decide);
}

bool is_faster_in_fp8(const Problem& p, const Device& device) {
  if (forced.as_ampere || forced.loop.value_or(MainLoop::kWgmma) != MainLoop::kWgmma) return false;
  return recalled(remembered_gains, p, device, gains_from_fp8);
}

}  // namespace awq
