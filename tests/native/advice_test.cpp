// Prints what users are told when their GPU or driver cannot run a build.
#include "core/advice.h"

#include <cstdio>

int main() {
  for (const int capability : {70, 75, 80}) {
    try {
      awq::require_capability("awq_v2_ext", 80, capability);
      std::puts("runs");
    } catch (const std::runtime_error& error) {
      std::puts(error.what());
    }
  }
  const int versions[][2] = {{13000, 12040}, {13000, 11080}, {12080, 12020}, {12080, 0}};
  for (const auto& [toolkit, driver] : versions) std::puts(awq::advice_on_driver(toolkit, driver).c_str());
}
