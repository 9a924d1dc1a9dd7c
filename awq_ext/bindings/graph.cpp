// Each takes a GPU's index, and works on torch's current stream there. Streams and graphs are addresses.
#include "core/graph.h"

#include "bindings/module.h"
#include "bindings/torch_api.h"

namespace awq {
namespace {

template <void* (*kAction)(Stream, void*)>
PyObject* on_stream(PyObject* arguments) {
  int index;
  unsigned long long graph = 0;
  if (!PyArg_ParseTuple(arguments, "i|K", &index, &graph)) return nullptr;
  const DeviceScope scope(index);
  return PyLong_FromVoidPtr(kAction(scope.stream(), reinterpret_cast<void*>(graph)));
}

void* create(Stream, void*) { return create_stream(); }
void* begin(Stream stream, void*) { return begin_capture(stream), nullptr; }
void* end(Stream stream, void*) { return end_capture(stream); }
void* launch(Stream stream, void* graph) { return launch_graph(graph, stream), nullptr; }
void* destroy(Stream, void* graph) { return destroy_graph(graph), nullptr; }

}  // namespace

PyMethodDef graph_methods[] = {
    {"create_stream", translating_errors<on_stream<create>>, METH_VARARGS, nullptr},
    {"begin_capture", translating_errors<on_stream<begin>>, METH_VARARGS, nullptr},
    {"end_capture", translating_errors<on_stream<end>>, METH_VARARGS, nullptr},
    {"launch_graph", translating_errors<on_stream<launch>>, METH_VARARGS, nullptr},
    {"destroy_graph", translating_errors<on_stream<destroy>>, METH_VARARGS, nullptr},
    {}};

}  // namespace awq
