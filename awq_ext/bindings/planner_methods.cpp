// What kernels_py asks of an extension that has a layout.
#include <algorithm>
#include <utility>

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

const LayoutTraits* traits_of(const std::string& name) {
  for (const NamedLayout& each : kLayouts) {
    if (name == each.name) return each.traits;
  }
  throw std::invalid_argument("no layout is called " + name);
}

const char* layout_name(const Problem& p) {
  const auto is_its = [&](const NamedLayout& each) { return each.traits == p.layout; };
  return std::find_if(kLayouts.begin(), kLayouts.end(), is_its)->name;
}

// (device index, m, k, n, group size, x is bf16, scales are bf16, layout, bits, experts, shared weights, x is
// FP8)
bool parse_problem(PyObject* arguments, int& index, Problem& p) {
  int x_bf16 = 0, scales_bf16 = 0, x_fp8 = 0;
  const char* layout = nullptr;
  if (!PyArg_ParseTuple(arguments, "iiiiippsiiip", &index, &p.m, &p.k, &p.n, &p.group_size, &x_bf16,
                        &scales_bf16, &layout, &p.bits, &p.experts, &p.shared_weights, &x_fp8))
    return false;
  if (p.m <= 0 || p.k <= 0 || p.n <= 0 || p.group_size <= 0)
    throw std::invalid_argument("sizes must be positive");
  p.has_fp8_x = x_fp8;
  p.n_is_padded = p.n % 8 != 0;
  p.n = round_up(p.n, 8);
  p.layout = traits_of(layout);
  p.dtype = x_bf16 ? DType::kBFloat16 : DType::kFloat16;
  p.scale_dtype = scales_bf16 ? DType::kBFloat16 : DType::kFloat16;
  return true;
}

PyObject* to_dict(const Plan& plan) {
  const Tile& tile = plan.tile();
  return Py_BuildValue("{sssisisNsisisNsi}", "loop", name_of(tile.loop), "tokens", tile.tokens, "columns",
                       tile.columns, "paired", PyBool_FromLong(tile.is_paired()), "splits", plan.splits,
                       "cluster", plan.cluster, "only_last_wave", PyBool_FromLong(plan.whole_tiles),
                       "streaming_blocks", plan.streamed_tiles ? plan.blocks : 0);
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

PyObject* python_advisor = nullptr;  // guarded by the GIL

// Clears the current Python error.
PyObject* take_exception() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return value;
}

std::string take_error_message() {
  PyObject* exception = take_exception();
  PyObject* text = PyObject_Str(exception);
  const char* message = text ? PyUnicode_AsUTF8AndSize(text, nullptr) : nullptr;
  const std::string result = message ? message : "the tuning table could not be read";
  Py_XDECREF(text);
  Py_DECREF(exception);
  PyErr_Clear();
  return result;
}

int raise_again(void* taken) {
  auto* exception = static_cast<PyObject*>(taken);
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(exception)), exception);
  Py_DECREF(exception);
  return -1;
}

// An op can only raise RuntimeError, which a server may swallow. So Ctrl-C, or a signal handler's exit, is
// held back until the op has returned.
PyObject* call_advisor(PyObject* advisor, const Problem& p, int device_index) {
  PyObject* answer = PyObject_CallFunction(advisor, "iiiiiiisiiii", device_index, p.m, p.k, p.n, p.group_size,
                                           p.dtype == DType::kBFloat16, p.scale_dtype == DType::kBFloat16,
                                           layout_name(p), p.bits, p.experts, p.shared_weights, p.has_fp8_x);
  if (answer ||
      !(PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) || PyErr_ExceptionMatches(PyExc_SystemExit)))
    return answer;
  PyObject* interruption = take_exception();
  answer = call_advisor(advisor, p, device_index);
  Py_AddPendingCall(raise_again, interruption);
  return answer;
}

// Ops run without the GIL.
int ask_python(const Problem& p, int device_index) {
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject* advisor = Py_NewRef(python_advisor);
  PyObject* answer = call_advisor(advisor, p, device_index);
  const int candidate = answer ? int(PyLong_AsLong(answer)) : -1;
  const auto error = PyErr_Occurred() ? std::optional(take_error_message()) : std::nullopt;
  Py_XDECREF(answer);
  Py_DECREF(advisor);
  PyGILState_Release(state);
  if (error) throw std::runtime_error(*error);
  return candidate;
}

// Takes a function of parse_problem's arguments, or None.
PyObject* advise(PyObject* arguments) {
  PyObject* function;
  if (!PyArg_ParseTuple(arguments, "O", &function)) return nullptr;
  // With None, the old function stays: another thread may be waiting for the GIL to call it.
  PyObject* replaced = function == Py_None ? nullptr : std::exchange(python_advisor, Py_NewRef(function));
  set_advisor(function == Py_None ? nullptr : ask_python);
  Py_XDECREF(replaced);
  return Py_BuildValue("");
}

}  // namespace

PyMethodDef planner_methods[] = {
    {"force", translating_errors<force>, METH_VARARGS, nullptr},
    {"advise", translating_errors<advise>, METH_VARARGS, nullptr},
    {"chosen_plan", translating_errors<chosen_plan>, METH_VARARGS, nullptr},
    {"candidates", translating_errors<candidates>, METH_VARARGS, nullptr},
    {"obstacles", translating_errors<obstacles>, METH_VARARGS, nullptr},
    {},
};

}  // namespace awq
