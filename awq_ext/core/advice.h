// What to tell a user whose GPU or driver cannot run this build. Plain C++.
#pragma once

#include <stdexcept>
#include <string>

namespace awq {

inline constexpr int kOldestCapability = 75;

inline std::string capability_name(int capability) {
  return std::to_string(capability / 10) + "." + std::to_string(capability % 10);
}

// CUDA writes 12.8 as 12080.
inline std::string cuda_name(int version) {
  return capability_name(version / 1000 * 10 + version % 1000 / 10);
}

// `driver` is the newest CUDA that the driver knows, and 0 if there is none.
inline std::string advice_on_driver(int toolkit, int driver) {
  const std::string start = "this build of autoawq-kernels is for CUDA " + cuda_name(toolkit) + ", and ";
  if (driver == 0) return start + "no NVIDIA driver was found";
  const std::string facts = start + "the NVIDIA driver is for CUDA " + cuda_name(driver) + ". Install ";
  const std::string upgrade = "a driver for CUDA " + cuda_name(toolkit) + " or later";
  const bool older_wheel_fits = toolkit / 1000 > 12 && driver / 1000 == 12;
  return facts + (older_wheel_fits ? "the +cu128 wheel, or " : "") + upgrade;
}

inline std::string advice_on_missing_code(const std::string& gpu) {
  return "this build of autoawq-kernels has no code for " + gpu +
         ". Install a wheel that has, or run `awq-kernels compile` and start again";
}

inline void require_supported_gpu(int capability) {
  if (capability >= kOldestCapability) return;
  throw std::runtime_error(
      "autoawq-kernels needs a GPU of compute capability 7.5 (T4, RTX 20) or later, and " +
      ("this one has " + capability_name(capability)) +
      ". No build runs on it: keep the model on the CPU, or uninstall autoawq-kernels and "
      "install triton, on which AutoAWQ then falls back");
}

inline void require_capability(const char* module, int oldest, int capability) {
  if (capability >= oldest) return;
  require_supported_gpu(capability);
  throw std::runtime_error(std::string(module) + " needs a GPU of compute capability " +
                           capability_name(oldest) + " or later, and this one has " +
                           capability_name(capability) +
                           ". kernels_py.convert turns its weights into a layout that this GPU can run");
}

}  // namespace awq
