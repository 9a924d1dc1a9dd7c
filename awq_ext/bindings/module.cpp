#include "bindings/module.h"

#include "core/common.h"

namespace awq {
namespace {

PyObject* build_info(PyObject*) {
  return Py_BuildValue("{ssssssss}", "platform", kIsHip ? "ROCm" : "CUDA", "toolkit", kBuildInfo.toolkit,
                       "architectures", kBuildInfo.architectures, "source_digest", kBuildInfo.source_digest);
}

PyMethodDef methods[] = {{"build_info", translating_errors<build_info>, METH_NOARGS, nullptr}, {}};

}  // namespace

PyObject* create_module(const char* name, std::initializer_list<PyMethodDef*> more_methods) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, name, nullptr, -1, methods};
  PyObject* module = PyModule_Create(&definition);
  for (PyMethodDef* table : more_methods) {
    if (module && PyModule_AddFunctions(module, table) < 0) Py_CLEAR(module);
  }
  return module;
}

}  // namespace awq
