#include "bindings/torch_api.h"

#ifdef _WIN32
#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "bindings/arguments.h"

namespace awq {
namespace {

// Looked up at run time, so that the library builds against and loads under a CPU-only torch.
void* find_in_gpu_torch(const char* name) {
#ifdef _WIN32
  const HMODULE library = GetModuleHandleA("torch_cuda.dll");
  return library ? reinterpret_cast<void*>(GetProcAddress(library, name)) : nullptr;
#else
  void* library = dlopen(kIsHip ? "libtorch_hip.so" : "libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  return library ? dlsym(library, name) : nullptr;
#endif
}

Stream current_stream(int index) {
  static const auto get = [] {
    void* symbol = find_in_gpu_torch("aoti_torch_get_current_cuda_stream");  // ROCm keeps the name
    if (!symbol)
      throw std::runtime_error(std::string("these kernels need torch for ") + (kIsHip ? "ROCm" : "CUDA"));
    return reinterpret_cast<AOTITorchError (*)(int32_t, void**)>(symbol);
  }();
  void* stream = nullptr;
  if (get(index, &stream) != AOTI_TORCH_SUCCESS)
    throw std::runtime_error("torch did not give its current stream");
  return static_cast<Stream>(stream);
}

}  // namespace

DeviceScope::DeviceScope(int index)
    : guard_(index), device_(activate_device(index)), stream_(current_stream(index)) {}

Tensor DeviceScope::empty(Sizes sizes, ScalarType dtype) const {
  std::vector<int64_t> strides(sizes.size());
  int64_t stride = 1;
  for (size_t axis = sizes.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(sizes[axis], 1);
  }
  // The stable ABI numbers dtypes for itself; torch::stable::empty would hide that, at a microsecond a call.
  const auto dtype_code = torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype_code,
                               aoti_torch_device_type_cuda(), device_.index, &handle) != AOTI_TORCH_SUCCESS) {
    // The stable ABI has no way to throw torch.OutOfMemoryError. kernels_py raises it on this first sentence.
    throw std::runtime_error("CUDA out of memory. Could not allocate " + name_of(dtype) + " " +
                             to_string(sizes) + " on cuda:" + std::to_string(device_.index));
  }
  return Tensor(handle);
}

}  // namespace awq
