#pragma once

#include "core/common.h"

namespace awq::ptx {

#if !AWQ_HIP
AWQ_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}
#endif

}  // namespace awq::ptx
