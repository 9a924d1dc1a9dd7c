// Vectors of 32-bit lanes, as wide as this file's instruction set allows. The baseline needs no intrinsics,
// and becomes SSE2 or NEON.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // of GCC 12's own AVX-512 header
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#endif

#define AWQ_INLINE __attribute__((always_inline))

namespace awq::cpu {
// Everything has internal linkage, or the linker could give one instruction set's code to another.
namespace {

#if defined(__AVX512BW__)
constexpr int kLanes = 16;
constexpr char kInstructionSet[] = "avx512";
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr char kInstructionSet[] = "avx2";
#else
constexpr int kLanes = 4;
constexpr char kInstructionSet[] = "baseline";
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

template <int kCount, class Body>
AWQ_INLINE inline void unroll(Body body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) AWQ_INLINE {
    (body(std::integral_constant<int, kIndex>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

template <class Vector>
AWQ_INLINE inline Vector load(const void* address) {
  Vector vector;
  __builtin_memcpy(&vector, address, sizeof vector);
  return vector;
}

template <class Vector>
AWQ_INLINE inline void store(void* address, Vector vector) {
  __builtin_memcpy(address, &vector, sizeof vector);
}

// A sweep reads too many rows of a row-major layout at once for the hardware to prefetch them.
constexpr int kStripsAhead = 4;

// Into the second level of the cache. The address need not be valid.
AWQ_INLINE inline void prefetch(const void* address, int64_t bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + bytes_ahead), 0, 2);
}

template <class ValueOf>
AWQ_INLINE inline Words by_lane(ValueOf value_of) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) AWQ_INLINE {
    return Words{uint32_t(value_of(kLane))...};
  }(std::make_integer_sequence<int, kLanes>{});
}

// Lane i of the result is lane `source_of(i)` of a and b, taken as one vector.
template <class SourceOf>
AWQ_INLINE inline Words shuffle(Words a, Words b, SourceOf) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) AWQ_INLINE {
#ifdef __clang__
    return __builtin_shufflevector(a, b, SourceOf{}(kLane)...);
#else
    return __builtin_shuffle(a, b, Ints{SourceOf{}(kLane)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

// Within each run of kRun lanes, a's and b's take turns: those of the runs' first halves, and then the
// others.
template <int kRun>
AWQ_INLINE inline void zip(Words a, Words b, Words* both) {
  both[0] = shuffle(a, b, [](int lane) { return lane % 2 * kLanes + lane / kRun * kRun + lane % kRun / 2; });
  both[1] = shuffle(
      a, b, [](int lane) { return lane % 2 * kLanes + lane / kRun * kRun + (lane % kRun + kRun) / 2; });
}

// Likewise of four vectors. With runs of four lanes, that transposes them.
template <int kRun>
AWQ_INLINE inline void zip(Words a, Words b, Words c, Words d, Words* all) {
  Words even[2], odd[2];
  zip<kRun>(a, c, even), zip<kRun>(b, d, odd);
  zip<kRun>(even[0], odd[0], all), zip<kRun>(even[1], odd[1], all + 2);
}

template <int kApart = kLanes / 2>
AWQ_INLINE inline float sum_of_lanes(Floats values) {
  values += Floats(shuffle(Words(values), Words(values), [](int lane) { return lane ^ kApart; }));
  if constexpr (kApart > 1) return sum_of_lanes<kApart / 2>(values);
  return values[0];
}

AWQ_INLINE inline Floats to_floats(Words codes) { return __builtin_convertvector(Ints(codes), Floats); }

AWQ_INLINE inline Floats lowest_nibble(Words words) {
#ifdef __AVX512BW__
  return _mm512_permutexvar_ps(__m512i(words),
                               to_floats(by_lane([](int lane) { return lane; })));  // masks too
#else
  return to_floats(words & 15);
#endif
}

// Lane i of words[j] is word j at address_of(i).
template <class AddressOf>
AWQ_INLINE inline void load_transposed(Words* words, AddressOf address_of) {
#if defined(__AVX512BW__)
  const auto quads = [&](int first) AWQ_INLINE {
    __m512i all = _mm512_broadcast_i32x4(load<__m128i>(address_of(first)));
    unroll<3>([&](auto part) AWQ_INLINE {
      all =
          _mm512_mask_broadcast_i32x4(all, 0xf0 << 4 * part, load<__m128i>(address_of(first + 4 + 4 * part)));
    });
    return Words(all);
  };
#elif defined(__AVX2__)
  const auto quads = [&](int first) AWQ_INLINE {
    return Words(_mm256_set_m128i(load<__m128i>(address_of(first + 4)), load<__m128i>(address_of(first))));
  };
#else
  const auto quads = [&](int first) AWQ_INLINE { return load<Words>(address_of(first)); };
#endif
  zip<4>(quads(0), quads(1), quads(2), quads(3), words);
}

// The two 16-bit numbers of each lane.
struct Pair {
  Floats low, high;
};

AWQ_INLINE inline Pair from_float16(Words words) {
#if defined(__AVX512BW__)
  const Words order = by_lane([](int lane) { return (lane % 8 * 4 + lane / 8) * 0x10001 + 0x20000; });
  const __m512i apart = _mm512_permutexvar_epi16(__m512i(order), __m512i(words));
  return {_mm512_cvtph_ps(_mm512_castsi512_si256(apart)),
          _mm512_cvtph_ps(_mm512_extracti64x4_epi64(apart, 1))};
#elif defined(__AVX2__)
  constexpr int64_t kLows = 0x0d0c090805040100, kHighs = 0x0f0e0b0a07060302;
  const __m256i in_lanes =
      _mm256_shuffle_epi8(__m256i(words), _mm256_setr_epi64x(kLows, kHighs, kLows, kHighs));
  const __m256i apart = _mm256_permute4x64_epi64(in_lanes, 0xd8);
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(apart)),
          _mm256_cvtph_ps(_mm256_extracti128_si256(apart, 1))};
#else
  // No subnormal float is made on the way: those are slow, or are flushed to zero.
  const auto widen = [](Words on_top) AWQ_INLINE {
    const Words magnitude = on_top >> 3 & 0x0fffe000, exponent = magnitude & 0x0f800000;
    const Words rebiased = magnitude + (112 << 23), is_tiny = Words(exponent == 0);
    const Words tiny = Words(Floats(rebiased + (1 << 23)) - 0x1p-14f);
    const Words size =
        (tiny & is_tiny) | (rebiased & ~is_tiny) | (Words(exponent == 0x0f800000) & 0x7f800000);
    return Floats(size | (on_top & 0x80000000));
  };
  return {widen(words << 16), widen(words)};
#endif
}

AWQ_INLINE inline Pair from_16_bits(Words words, bool is_bfloat16) {
  return is_bfloat16 ? Pair{Floats(words << 16), Floats(words & 0xffff0000)} : from_float16(words);
}

// A lane for each of the 16-bit numbers at `address`.
AWQ_INLINE inline Floats load_16_bits(const uint16_t* address, bool is_bfloat16) {
#if defined(__AVX512BW__)
  if (!is_bfloat16) return _mm512_cvtph_ps(load<__m256i>(address));
  return Floats(Words(_mm512_cvtepu16_epi32(load<__m256i>(address))) << 16);
#elif defined(__AVX2__)
  if (!is_bfloat16) return _mm256_cvtph_ps(load<__m128i>(address));
  return Floats(Words(_mm256_cvtepu16_epi32(load<__m128i>(address))) << 16);
#else
  return from_16_bits(__builtin_convertvector(load<Halves>(address), Words), is_bfloat16).low;
#endif
}

// A lane for each nibble from the `first`, which is a multiple of 4 in the baseline and otherwise of 8.
AWQ_INLINE inline Words load_nibbles(const uint32_t* words, int64_t first) {
  const Words spread =
      by_lane([&](int lane) AWQ_INLINE { return words[first / 8 + lane / 8] >> first % 8 * 4; });
  return spread >> by_lane([](int lane) { return lane % 8 * 4; }) & 15;
}

// Rounds to nearest. With an interleave, which like kCount is then 8, the vectors' lanes take turns.
template <int kCount, int kInterleave>
AWQ_INLINE inline void store_bfloat16(uint16_t* address, const Floats* vectors) {
  const auto on_top = [&](int vector) AWQ_INLINE {
    const Words bits = Words(vectors[vector]);
    const Words is_a_number = Words(vectors[vector] == vectors[vector]);  // a carry could make NaN finite
    return (bits + ((0x7fff + (bits >> 16 & 1)) & is_a_number)) & 0xffff0000;
  };
  if constexpr (kInterleave == 1) {
    unroll<kCount>([&](auto vector) AWQ_INLINE {
      store(address + vector * kLanes, __builtin_convertvector(on_top(vector) >> 16, Halves));
    });
  } else {
    Words pairs[kCount / 2];
    unroll<kCount / 2>([&](auto pair)
                           AWQ_INLINE { pairs[pair] = on_top(2 * pair) >> 16 | on_top(2 * pair + 1); });
    Words zipped[kCount / 2];
    zip<kLanes>(pairs[0], pairs[1], pairs[2], pairs[3], zipped);
    unroll<kCount / 2>([&](auto index) AWQ_INLINE { store(address + 2 * index * kLanes, zipped[index]); });
  }
}

// Integer codes to weights. A zero point times a scale is exact, so a code that equals it gives 0.
struct Scaler {
  Floats scale, offset;

  AWQ_INLINE static Scaler around(Floats zero, Floats scale) { return {scale, -zero * scale}; }
  AWQ_INLINE Floats operator()(Floats codes) const { return codes * scale + offset; }
  AWQ_INLINE Floats operator()(Words codes) const { return (*this)(to_floats(codes)); }
};

}  // namespace
}  // namespace awq::cpu
