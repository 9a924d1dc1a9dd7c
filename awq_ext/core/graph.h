// CUDA graphs, for kernels_py/_runtime/graphs.py, which says why torch's own do not serve. Plain C++.
#pragma once

#include "core/common.h"

namespace awq {

Stream create_stream();  // on the current GPU
void begin_capture(Stream stream);
// Ends the capture even where it throws.
void* end_capture(Stream stream);
void launch_graph(void* graph, Stream stream);
void destroy_graph(void* graph);

}  // namespace awq
