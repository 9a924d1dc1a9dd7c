#include "core/check.cuh"
#include "core/graph.h"

namespace awq {

Stream create_stream() {
  Stream stream;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return stream;
}

// Relaxed, so that every thread may still allocate and wait for other streams.
void begin_capture(Stream stream) {
  check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "begin a capture");
}

void* end_capture(Stream stream) {
  cudaGraph_t graph;
  check_cuda(cudaStreamEndCapture(stream, &graph), "end a capture");
  cudaGraphExec_t executable;
  const cudaError_t status = cudaGraphInstantiateWithFlags(&executable, graph, 0);
  check_cuda(cudaGraphDestroy(graph), "destroy a graph");
  check_cuda(status, "instantiate a graph");
  return executable;
}

void launch_graph(void* graph, Stream stream) {
  check_cuda(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), stream), "launch a graph");
}

void destroy_graph(void* graph) {
  check_cuda(cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph)), "destroy a graph");
}

}  // namespace awq
