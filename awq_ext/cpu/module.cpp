// kernels_py._cpu_ext. It takes addresses, from the ops in kernels_py/_ops, which have checked the tensors.
#include <Python.h>
#include <torch/csrc/stable/c/shim.h>

#include <new>

#include "cpu/attention.h"
#include "cpu/instruction_sets.h"
#include "cpu/matmul.h"
#include "cpu/norm.h"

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
  int widest, is_bfloat16;
  if (!PyArg_ParseTuple(tuple, "siLLLLLLLLLp", &layout, &widest, &matrix.codes, &matrix.scales, &matrix.extra,
                        &matrix.code_rows, &matrix.scale_rows, &matrix.scale_stride, &matrix.k, &matrix.n,
                        &matrix.group_size, &is_bfloat16)) {
    return 0;
  }
  matrix.has_bfloat16_scales = is_bfloat16, kernel = find_kernel(layout, matrix, widest);
  return 1;
}

// Takes a sequence with a tuple or None for each.
bool parse_views(PyObject* tuples, std::initializer_list<View*> views) {
  Py_ssize_t index = 0;
  for (View* view : views) {
    PyObject* tuple = PyList_GetItem(tuples, index++);
    int64_t* strides = (*view = {}).strides;
    if (!tuple || (tuple != Py_None && !PyArg_ParseTuple(tuple, "LiLLLL", &view->data, &view->type, strides,
                                                         strides + 1, strides + 2, strides + 3)))
      return false;
  }
  return true;
}

// An op's method gives whether there was a kernel to run.
template <class Work>
PyObject* without_the_lock(Work work) {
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
  PyObject* views;
  Weights weights;
  Operands op;
  if (!PyArg_ParseTuple(arguments, "OO&iLLL", &views, parse_weights, &weights, &op.gate, &op.m, &op.x_width,
                        &op.sources) ||
      !parse_views(views, {&op.y, &op.x, &op.bias, &op.residual})) {
    return nullptr;
  }
  if (!weights.kernel) Py_RETURN_FALSE;
  return without_the_lock([&] { multiply(*weights.kernel, weights.matrix, op); });
}

PyObject* expand_method(PyObject*, PyObject* arguments) {
  Weights weights;
  long long first_column, count;
  uint16_t* dense;
  if (!PyArg_ParseTuple(arguments, "O&LLL", parse_weights, &weights, &first_column, &count, &dense))
    return nullptr;
  if (!weights.kernel || !weights.kernel->expand) Py_RETURN_FALSE;
  return without_the_lock([&] { expand(*weights.kernel, weights.matrix, first_column, count, dense); });
}

PyObject* normalize_method(PyObject*, PyObject* arguments) {
  PyObject* views;
  Norm op;
  if (!PyArg_ParseTuple(arguments, "OLLfp", &views, &op.rows, &op.width, &op.eps, &op.adds_one) ||
      !parse_views(views, {&op.out, &op.residual, &op.x, &op.weight})) {
    return nullptr;
  }
  return without_the_lock([&] { normalize(op); });
}

PyObject* attend_method(PyObject*, PyObject* arguments) {
  PyObject* views;
  int set;
  RingAttention op;
  if (!PyArg_ParseTuple(arguments, "OiLLLLLLLLLLfffpp", &views, &set, &op.starts, &op.lengths, &op.batch,
                        &op.tokens, &op.heads, &op.size, &op.kv_heads, &op.capacity, &op.window,
                        &op.rotated_pairs, &op.scale, &op.softcap, &op.eps, &op.is_interleaved,
                        &op.adds_one) ||
      !parse_views(views, {&op.out, &op.keys, &op.values, &op.q, &op.k, &op.v, &op.sinks, &op.cos, &op.sin,
                           &op.q_gain, &op.k_gain})) {
    return nullptr;
  }
  return without_the_lock([&] { attend(*usable_sets()[set], op); });
}

PyObject* instruction_set(PyObject*, PyObject* arguments) {
  Weights weights;
  if (!PyArg_ParseTuple(arguments, "O&", parse_weights, &weights)) return nullptr;
  return Py_BuildValue("z", weights.kernel ? weights.kernel->instruction_set : nullptr);
}

PyObject* build_info(PyObject*, PyObject*) {
  const auto& sets = usable_sets();
  PyObject* names = PyTuple_New(sets.size());
  for (size_t index = 0; names && index < sets.size(); ++index)
    PyTuple_SetItem(names, index, PyUnicode_FromString(sets[index]->matmuls->instruction_set));
  return Py_BuildValue("{sNsNss}", "instruction_sets", names, "multiplies_bfloat16",
                       PyBool_FromLong(multiplies_bfloat16()), "source_digest", kSourceDigest);
}

PyMethodDef methods[] = {{"multiply", multiply_method, METH_VARARGS, nullptr},
                         {"expand", expand_method, METH_VARARGS, nullptr},
                         {"normalize", normalize_method, METH_VARARGS, nullptr},
                         {"attend", attend_method, METH_VARARGS, nullptr},
                         {"instruction_set", instruction_set, METH_VARARGS, nullptr},
                         {"build_info", build_info, METH_NOARGS, nullptr},
                         {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cpu_ext", nullptr, -1, methods};

}  // namespace
}  // namespace awq::cpu

PyMODINIT_FUNC PyInit__cpu_ext() { return PyModule_Create(&awq::cpu::definition); }
