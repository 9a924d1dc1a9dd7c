// kernels_py._cpu_ext. It takes addresses, from kernels_py/_ops/cpu.py, which has checked the tensors.
#include <Python.h>
#include <torch/csrc/stable/c/shim.h>

#include <new>

#include "cpu/matmul.h"

extern const char kSourceDigest[];  // generated

namespace awq::cpu {

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<const std::function<void(int64_t, int64_t)>*>(context))(begin, end);
  };
  // Allocating is all that a task can fail at.
  if (torch_parallel_for(0, count, grain, call, const_cast<void*>(static_cast<const void*>(&body))))
    throw std::bad_alloc();
}

namespace {

static_assert(sizeof(void*) == sizeof(long long));  // both are parsed as "L"

struct Weights {
  Matrix matrix;
  const Kernel* kernel;
};

int parse_weights(PyObject* tuple, void* address) {
  auto& [matrix, kernel] = *static_cast<Weights*>(address);
  const char* layout;
  int most, is_bfloat16;
  if (!PyArg_ParseTuple(tuple, "siLLLLLLLLLp", &layout, &most, &matrix.codes, &matrix.scales, &matrix.extra,
                        &matrix.code_rows, &matrix.scale_rows, &matrix.scale_stride, &matrix.k, &matrix.n,
                        &matrix.group_size, &is_bfloat16)) {
    return 0;
  }
  matrix.has_bfloat16_scales = is_bfloat16, kernel = find_kernel(layout, matrix, most);
  return 1;
}

int parse_rows(PyObject* tuple, void* address) {
  Rows& rows = *static_cast<Rows*>(address) = {};
  return tuple == Py_None ||
         PyArg_ParseTuple(tuple, "LiLL", &rows.data, &rows.type, &rows.row_stride, &rows.column_stride);
}

// Gives whether there was a kernel to run.
template <class Work>
PyObject* without_the_lock(const Weights& weights, Work work) {
  if (!weights.kernel) Py_RETURN_FALSE;
  PyThreadState* state = PyEval_SaveThread();
  try {
    work();
  } catch (const std::bad_alloc&) {
    PyEval_RestoreThread(state);
    return PyErr_NoMemory();
  }
  PyEval_RestoreThread(state);
  Py_RETURN_TRUE;
}

PyObject* multiply_method(PyObject*, PyObject* arguments) {
  Weights weights;
  Operands operands;
  if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&iLLL", parse_weights, &weights, parse_rows, &operands.y,
                        parse_rows, &operands.x, parse_rows, &operands.bias, parse_rows, &operands.residual,
                        &operands.gate, &operands.m, &operands.x_width, &operands.sources)) {
    return nullptr;
  }
  return without_the_lock(weights, [&] { multiply(*weights.kernel, weights.matrix, operands); });
}

PyObject* expand_method(PyObject*, PyObject* arguments) {
  Weights weights;
  long long first_column, count;
  uint16_t* dense;
  if (!PyArg_ParseTuple(arguments, "O&LLL", parse_weights, &weights, &first_column, &count, &dense))
    return nullptr;
  if (weights.kernel && !weights.kernel->expand) Py_RETURN_FALSE;
  return without_the_lock(weights,
                          [&] { expand(*weights.kernel, weights.matrix, first_column, count, dense); });
}

PyObject* instruction_set(PyObject*, PyObject* arguments) {
  Weights weights;
  if (!PyArg_ParseTuple(arguments, "O&", parse_weights, &weights)) return nullptr;
  return Py_BuildValue("z", weights.kernel ? weights.kernel->instruction_set : nullptr);
}

PyObject* build_info(PyObject*, PyObject*) {
  const auto names = instruction_sets();
  PyObject* sets = PyTuple_New(names.size());
  for (size_t index = 0; sets && index < names.size(); ++index)
    PyTuple_SetItem(sets, index, PyUnicode_FromString(names[index]));
  return Py_BuildValue("{sNsNss}", "instruction_sets", sets, "multiplies_bfloat16",
                       PyBool_FromLong(multiplies_bfloat16()), "source_digest", kSourceDigest);
}

PyMethodDef methods[] = {{"multiply", multiply_method, METH_VARARGS, nullptr},
                         {"expand", expand_method, METH_VARARGS, nullptr},
                         {"instruction_set", instruction_set, METH_VARARGS, nullptr},
                         {"build_info", build_info, METH_NOARGS, nullptr},
                         {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cpu_ext", nullptr, -1, methods};

}  // namespace
}  // namespace awq::cpu

PyMODINIT_FUNC PyInit__cpu_ext() { return PyModule_Create(&awq::cpu::definition); }
