// For each float on standard input, writes its bfloat16 and its E5M2 as two 16-bit words.
#include "core/soft_float.h"

#include <cstdio>

int main() {
  for (uint32_t bits; std::fread(&bits, sizeof(bits), 1, stdin);) {
    const uint16_t results[] = {awq::to_bfloat16_bits(bits), awq::to_e5m2_bits(bits)};
    std::fwrite(results, sizeof(results), 1, stdout);
  }
}
