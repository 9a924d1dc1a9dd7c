// The Python module that every extension is. Loading one registers its CUDA ops. Its own functions serve
// `info`, `check`, `bench` and the tests, through kernels_py/_native.py and _plans.py.
#pragma once

#include <Python.h>

#include <initializer_list>
#include <stdexcept>

namespace awq {

extern PyMethodDef planner_methods[];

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
