#include "bindings/blas.h"

#include <Python.h>

#include <algorithm>

namespace awq {
namespace {

constexpr int kMostWidenedElements = 1 << 23;  // of each operand, so that the scratch stays under 128 MiB
constexpr int kMostWidenedColumns = 1024;
constexpr int64_t kBlasWorkspaceBytes = 32 << 20;

// The stable ABI does not give this setting.
bool allows_fp16_accumulation() {
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject* backend = PyImport_ImportModule("torch.backends.cuda");
  PyObject* matmul = backend ? PyObject_GetAttrString(backend, "matmul") : nullptr;
  PyObject* setting = matmul ? PyObject_GetAttrString(matmul, "allow_fp16_accumulation") : nullptr;
  const bool is_allowed = setting != Py_False;  // widening is right either way
  PyErr_Clear();
  for (PyObject* each : {setting, matmul, backend}) Py_XDECREF(each);
  PyGILState_Release(state);
  return is_allowed;
}

// With an fp32 result, no setting of torch's lets the BLAS add its splits in 16 bits.
void multiply_into_floats(const Tensor& accumulators, const Tensor& x, const Tensor& dense,
                          const DeviceScope& scope) {
  using torch::stable::detail::from;
  const bool is_widened = x.scalar_type() == ScalarType::Float;
  StableIValue stack[] = {from(x), from(dense), is_widened ? from(accumulators) : from(ScalarType::Float), 0};
  if (!is_widened) stack[3] = from(accumulators);
  if (torch_call_dispatcher("aten::mm", is_widened ? "out" : "dtype_out", stack, TORCH_ABI_VERSION) !=
      AOTI_TORCH_SUCCESS) {
    scope.empty({kBlasWorkspaceBytes}, ScalarType::Byte);  // throws the right error if memory was the cause
    throw std::runtime_error(
        "torch.mm failed on the dequantized weights. Possible causes: the preferred BLAS has no fp32 "
        "results; "
        "no call came before a graph capture. kernels_py.force_main_loop(\"simt\") does without it");
  }
  torch::stable::detail::to<Tensor>(stack[0]);  // releases the result
}

}  // namespace

void multiply_by_blas(const Problem& p, const Plan& plan, const Buffers& buffers, const DeviceScope& scope,
                      const float* column_scales,
                      const std::function<void(const DenseColumns&)>& dequantize) {
  const ScalarType dtype = p.dtype == DType::kFloat16 ? ScalarType::Half : ScalarType::BFloat16;
  // Under that setting torch refuses an fp32 result of fp16 operands. They are exact in fp32, and in TF32.
  const bool widens = dtype == ScalarType::Half && allows_fp16_accumulation();
  int most_rows = plan.tile_tokens, most_columns = dense_columns(p, plan);
  if (widens) {
    const int most_lines = std::max(1, kMostWidenedElements / p.k);
    most_rows = std::min(most_rows, most_lines);
    most_columns = std::min({most_columns, kMostWidenedColumns, std::max(64, most_lines / 64 * 64)});
  }
  const auto operand = [&](const Tensor& matrix) {
    if (!widens) return matrix;
    Tensor widened = scope.empty(matrix.sizes(), ScalarType::Float);
    return torch::stable::copy_(widened, matrix);
  };
  const Tensor dense = scope.empty({p.k, most_columns}, dtype);
  const Tensor accumulators = scope.empty({most_rows, most_columns}, ScalarType::Float);
  // Bare memory, so that autograd records nothing when x requires a gradient.
  const torch::stable::Device device(torch::headeronly::DeviceType::CUDA, scope.device().index);
  const auto matrix = [&](const void* data, Sizes sizes, int64_t stride, ScalarType type) {
    return torch::stable::from_blob(const_cast<void*>(data), sizes, {stride, 1}, device, type);
  };
  for (int left = 0; left < p.n; left += most_columns) {
    const int columns = std::min(most_columns, p.n - left);
    dequantize({dense.data_ptr(), p.dtype, left, columns});
    const Tensor weights = operand(matrix(dense.data_ptr(), {p.k, columns}, columns, dtype));
    for (int64_t top = 0; top < p.m; top += most_rows) {
      const int64_t rows = std::min<int64_t>(most_rows, p.m - top);
      const auto* x = static_cast<const uint16_t*>(buffers.x) + top * buffers.x_stride;
      const Tensor part = matrix(accumulators.data_ptr(), {rows, columns}, columns, ScalarType::Float);
      multiply_into_floats(part, operand(matrix(x, {rows, p.k}, buffers.x_stride, dtype)), weights, scope);
      launch_finish(
          p, buffers,
          {static_cast<const float*>(part.data_ptr()), int(top), int(rows), left, columns, column_scales},
          scope.device(), scope.stream());
    }
  }
}

}  // namespace awq
