// The GPU's runtime and its float16, from CUDA or from HIP.
#pragma once

#include "core/common.h"

#if AWQ_HIP
#include "core/hip.cuh"
#else
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#endif
