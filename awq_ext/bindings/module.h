// The Python module that every extension is. Loading one registers its CUDA ops. Its own functions serve
// `info`, `check`, `bench` and the tests, through kernels_py/_runtime.
#pragma once

#include <Python.h>

#include <initializer_list>
#include <stdexcept>
#include <vector>

namespace awq {

struct LayoutTraits;

struct NamedLayout {
  const char* name;  // as in Python
  const LayoutTraits* traits;
};

struct BuildInfo {
  const char *toolkit, *architectures, *source_digest;
};

// The build generates these two for each extension, with its PyInit function.
extern const std::vector<NamedLayout> kLayouts;
extern const BuildInfo kBuildInfo;

extern PyMethodDef planner_methods[], read_floor_methods[], graph_methods[];

// Call it once.
PyObject* create_module(const char* name, std::initializer_list<PyMethodDef*> more_methods);

template <PyObject* (*kFunction)(PyObject*)>
PyObject* translating_errors(PyObject*, PyObject* arguments) {
  try {
    return kFunction(arguments);
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace awq
