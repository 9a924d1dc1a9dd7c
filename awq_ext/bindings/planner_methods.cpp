// What kernels_py/_plans.py asks of an extension that has a layout.
#include <map>

#include "bindings/module.h"
#include "bindings/planner.h"
#include "bindings/torch_api.h"

namespace awq {
namespace {

// Takes over `item`. On failure, drops the list and leaves it null.
void append(PyObject*& list, PyObject* item) {
  if (list && (!item || PyList_Append(list, item) < 0)) Py_CLEAR(list);
  Py_XDECREF(item);
}

PyObject* force(PyObject* arguments) {
  const char* name = nullptr;
  int candidate = 0, as_ampere = 0;
  if (!PyArg_ParseTuple(arguments, "zip", &name, &candidate, &as_ampere)) return nullptr;
  Override forced{{}, candidate, as_ampere != 0};
  for (const MainLoop loop : kFastestFirst) {
    if (name && std::string(name) == name_of(loop)) forced.loop = loop;
  }
  set_override(forced);
  return Py_BuildValue("");
}

// (device index, m, k, n, group size, x is bf16, scales are bf16, layout, bits, experts)
bool parse_problem(PyObject* arguments, int& index, Problem& p) {
  static const std::map<std::string, Format> formats = {{"gemm", Format::kAwqGemm},
                                                        {"gemv", Format::kAwqGemv},
                                                        {"gemv_fast", Format::kAwqGemvFast},
                                                        {"gptq", Format::kGptq},
                                                        {"exl2", Format::kExl2}};
  int x_bf16 = 0, scales_bf16 = 0;
  const char* layout = nullptr;
  if (!PyArg_ParseTuple(arguments, "iiiiippsii", &index, &p.m, &p.k, &p.n, &p.group_size, &x_bf16,
                        &scales_bf16, &layout, &p.bits, &p.experts))
    return false;
  if (p.m <= 0 || p.k <= 0 || p.n <= 0 || p.group_size <= 0)
    throw std::invalid_argument("sizes must be positive");
  p.n_is_padded = p.n % 8 != 0;
  p.n = round_up(p.n, 8);
  p.format = formats.at(layout);
  p.dtype = x_bf16 ? DType::kBFloat16 : DType::kFloat16;
  p.scale_dtype = scales_bf16 ? DType::kBFloat16 : DType::kFloat16;
  return true;
}

PyObject* to_dict(const Plan& plan) {
  return Py_BuildValue("{sssisisisN}", "loop", name_of(plan.tile().loop), "tokens", plan.tile().tokens,
                       "columns", plan.tile().columns, "splits", plan.splits, "cluster",
                       PyBool_FromLong(plan.cluster));
}

PyObject* chosen_plan(PyObject* arguments) {
  int index;
  Problem problem;
  if (!parse_problem(arguments, index, problem)) return nullptr;
  return to_dict(plan_for(problem, DeviceScope(index).device()));
}

PyObject* candidates(PyObject* arguments) {
  int index;
  Problem problem;
  if (!parse_problem(arguments, index, problem)) return nullptr;
  const Override& forced = current_override();
  const std::vector<Plan> plans =
      candidate_plans(problem, forced.apply(DeviceScope(index).device()), forced.loop);
  PyObject* list = PyList_New(0);
  for (const Plan& plan : plans) append(list, to_dict(plan));
  return list;
}

PyObject* obstacles(PyObject* arguments) {
  int index;
  Problem problem;
  if (!parse_problem(arguments, index, problem)) return nullptr;
  const Device device = current_override().apply(DeviceScope(index).device());
  PyObject* list = PyList_New(0);
  for (const MainLoop loop : kFastestFirst)
    append(list, Py_BuildValue("sz", name_of(loop), obstacle(loop, problem, device)));
  return list;
}

}  // namespace

PyMethodDef planner_methods[] = {
    {"force", translating_errors<force>, METH_VARARGS, nullptr},
    {"chosen_plan", translating_errors<chosen_plan>, METH_VARARGS, nullptr},
    {"candidates", translating_errors<candidates>, METH_VARARGS, nullptr},
    {"obstacles", translating_errors<obstacles>, METH_VARARGS, nullptr},
    {},
};

}  // namespace awq
