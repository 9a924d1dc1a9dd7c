// Declared only. The host fills a tile by the copies of the mma loop.
#pragma once

#include <cstdint>
#include <initializer_list>

struct CUtensorMap {};

namespace awq {

CUtensorMap make_tensor_map(const void*, std::initializer_list<std::initializer_list<int64_t>>, bool);

}  // namespace awq
