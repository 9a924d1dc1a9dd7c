#include "ops/read_floor.h"

#include "bindings/module.h"
#include "bindings/torch_api.h"

namespace awq {
namespace {

// (device index, address, bytes, address of a sink word)
PyObject* read_floor(PyObject* arguments) {
  int index;
  unsigned long long data, bytes, sink;
  if (!PyArg_ParseTuple(arguments, "iKKK", &index, &data, &bytes, &sink)) return nullptr;
  const DeviceScope scope(index);
  launch_read_floor(reinterpret_cast<const void*>(data), bytes / 16, reinterpret_cast<uint32_t*>(sink),
                    scope.device(), scope.stream());
  return Py_BuildValue("");
}

}  // namespace

PyMethodDef read_floor_methods[] = {{"read_floor", translating_errors<read_floor>, METH_VARARGS, nullptr},
                                    {}};

}  // namespace awq
