#pragma once

#include "core/common.h"
#include "core/device.h"

namespace awq {

// Reads `vectors` 16-byte vectors and does nothing with them: the time that no matmul on as many bytes can
// beat by much. `sink` is one word, whose contents afterwards mean nothing.
void launch_read_floor(const void* data, int64_t vectors, uint32_t* sink, const Device& device,
                       Stream stream);

}  // namespace awq
