// Warpgroup-level tensor-core instructions (sm_90a only).
#pragma once

#include "core/numeric.cuh"
#include "ptx/address.cuh"

namespace awq::ptx {

AWQ_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
AWQ_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
AWQ_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a register's reads and writes across this point. If one lands among the
// wgmmas that use it, ptxas serializes them all (its note C7515). Clobbering memory too would only slow the
// build.
AWQ_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)); }
AWQ_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)); }

template <int kRegisters>
AWQ_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
AWQ_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Describes 128-byte rows under the 128-byte swizzle, from `offset` bytes into the tile.
AWQ_DEVICE uint64_t swizzled_operand(const void* tile, uint32_t offset) {
  constexpr uint64_t kEightRowStride = uint64_t{1024 >> 4} << 32, kSwizzle128 = uint64_t{1} << 62;
  return ((shared_address(tile) >> 4 & 0x3fff) + (offset >> 4)) | kEightRowStride | kSwizzle128;
}

// clang-format off
#define AWQ_D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define AWQ_D8(i) AWQ_D4(i), AWQ_D4(i + 4)
#define AWQ_D16(i) AWQ_D8(i), AWQ_D8(i + 8)
#define AWQ_R4 "%0,%1,%2,%3"
#define AWQ_R8 AWQ_R4 ",%4,%5,%6,%7"
#define AWQ_R16 AWQ_R8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define AWQ_R24 AWQ_R16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define AWQ_R32 AWQ_R24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define AWQ_R40 AWQ_R32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define AWQ_R48 AWQ_R40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define AWQ_R56 AWQ_R48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define AWQ_R64 AWQ_R56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define AWQ_R72 AWQ_R64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define AWQ_R80 AWQ_R72 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define AWQ_WGMMA_AS(type, shape, outputs, inputs, ...)                                              \
  asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." type "." type " {" outputs "}, " inputs \
               ", 1, 1, 0;" : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdd}))
#define AWQ_WGMMA(registers, ...)                                                                    \
  template <class T, bool kAdd>                                                                      \
  AWQ_DEVICE void wgmma(float (&d)[registers], const uint32_t (&a)[4], uint64_t b) {                 \
    if constexpr (kIsHalf<T>) AWQ_WGMMA_AS("f16", __VA_ARGS__);                                      \
    else AWQ_WGMMA_AS("bf16", __VA_ARGS__);                                                          \
  }

// d[64, n] = a[64, 16] @ b[16, n], plus d if kAdd; a is in registers and b in shared memory.
AWQ_WGMMA(4, "m64n8k16", AWQ_R4, "{%4,%5,%6,%7}, %8, %9", AWQ_D4(0))
AWQ_WGMMA(8, "m64n16k16", AWQ_R8, "{%8,%9,%10,%11}, %12, %13", AWQ_D8(0))
AWQ_WGMMA(16, "m64n32k16", AWQ_R16, "{%16,%17,%18,%19}, %20, %21", AWQ_D16(0))
AWQ_WGMMA(24, "m64n48k16", AWQ_R24, "{%24,%25,%26,%27}, %28, %29", AWQ_D16(0), AWQ_D8(16))
AWQ_WGMMA(32, "m64n64k16", AWQ_R32, "{%32,%33,%34,%35}, %36, %37", AWQ_D16(0), AWQ_D16(16))
AWQ_WGMMA(40, "m64n80k16", AWQ_R40, "{%40,%41,%42,%43}, %44, %45", AWQ_D16(0), AWQ_D16(16), AWQ_D8(32))
AWQ_WGMMA(48, "m64n96k16", AWQ_R48, "{%48,%49,%50,%51}, %52, %53", AWQ_D16(0), AWQ_D16(16), AWQ_D16(32))
AWQ_WGMMA(64, "m64n128k16", AWQ_R64, "{%64,%65,%66,%67}, %68, %69", AWQ_D16(0), AWQ_D16(16), AWQ_D16(32), AWQ_D16(48))
AWQ_WGMMA(72, "m64n144k16", AWQ_R72, "{%72,%73,%74,%75}, %76, %77", AWQ_D16(0), AWQ_D16(16), AWQ_D16(32), AWQ_D16(48), AWQ_D8(64))
AWQ_WGMMA(80, "m64n160k16", AWQ_R80, "{%80,%81,%82,%83}, %84, %85", AWQ_D16(0), AWQ_D16(16), AWQ_D16(32), AWQ_D16(48), AWQ_D16(64))

// The same for a[64, 32] and b[32, 128] in E4M3. Its sums keep only about 13 bits.
template <bool kAdd>
AWQ_DEVICE void wgmma_e4m3(float (&d)[64], const uint32_t (&a)[4], uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" AWQ_R64 "}, {%64,%65,%66,%67}, %68, %69, 1, 1;"
               : AWQ_D16(0), AWQ_D16(16), AWQ_D16(32), AWQ_D16(48)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdd}));
}

// Into pairs of float16.
#define AWQ_H4(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define AWQ_H16(i) AWQ_H4(i), AWQ_H4(i + 4), AWQ_H4(i + 8), AWQ_H4(i + 12)
AWQ_DEVICE void wgmma_e4m3(uint32_t (&d)[32], const uint32_t (&a)[4], uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f16.e4m3.e4m3 {" AWQ_R32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1;"
               : AWQ_H16(0), AWQ_H16(16)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// These three work on eight of a wgmma's results, whose pairs take the two scales in turn. They stay where they are
// written, as plain code would between pins. So many pins take minutes to compile.
AWQ_DEVICE void add_scaled(float* d, const float* sums, float2 scales) {
  asm volatile("fma.rn.f32 %0, %8, %16, %0; fma.rn.f32 %1, %9, %16, %1; fma.rn.f32 %2, %10, %17, %2; fma.rn.f32 %3, %11, %17, %3;"
               "fma.rn.f32 %4, %12, %16, %4; fma.rn.f32 %5, %13, %16, %5; fma.rn.f32 %6, %14, %17, %6; fma.rn.f32 %7, %15, %17, %7;"
               : AWQ_D8(0)
               : "f"(sums[0]), "f"(sums[1]), "f"(sums[2]), "f"(sums[3]), "f"(sums[4]), "f"(sums[5]), "f"(sums[6]), "f"(sums[7]),
                 "f"(scales.x), "f"(scales.y));
}

#define AWQ_ADD_PAIR(low, high, pair, scale)                                                        \
  "mov.b32 {a, b}, " pair "; cvt.f32.f16 v, a; fma.rn.f32 " low ", v, " scale ", " low ";"          \
  "cvt.f32.f16 v, b; fma.rn.f32 " high ", v, " scale ", " high ";"
AWQ_DEVICE void add_scaled(float* d, const uint32_t* halves, float2 scales) {
  asm volatile("{.reg .f16 a, b; .reg .f32 v;"
               AWQ_ADD_PAIR("%0", "%1", "%8", "%12") AWQ_ADD_PAIR("%2", "%3", "%9", "%13")
               AWQ_ADD_PAIR("%4", "%5", "%10", "%12") AWQ_ADD_PAIR("%6", "%7", "%11", "%13") "}"
               : AWQ_D8(0)
               : "r"(halves[0]), "r"(halves[1]), "r"(halves[2]), "r"(halves[3]), "f"(scales.x), "f"(scales.y));
}

AWQ_DEVICE void scale_in_place(uint32_t* d, uint2 scales) {
  asm volatile("mul.rn.f16x2 %0, %0, %4; mul.rn.f16x2 %1, %1, %5; mul.rn.f16x2 %2, %2, %4; mul.rn.f16x2 %3, %3, %5;"
               : AWQ_H4(0) : "r"(scales.x), "r"(scales.y));
}
// clang-format on

}  // namespace awq::ptx
