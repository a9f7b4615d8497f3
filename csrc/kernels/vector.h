// Vector types and the helpers that need no particular instruction.
//
// A file in isa/ defines kLanes, includes this, adds its primitives and includes table.h. All of it
// has internal linkage and uses no standard-library function with a body: the linker must never
// pick a copy compiled for instructions that the CPU lacks.
#pragma once

#include <type_traits>
#include <utility>

#include "../kernels.h"

#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE
#define NEVER_INLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 32")
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace foredraft {
namespace {

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));
using Table = uint8_t __attribute__((vector_size(16)));

#ifdef HAS_BF16_DOT
constexpr bool kHasBf16Dot = true;
#else
constexpr bool kHasBf16Dot = false;
#endif
constexpr int kTileVectors = kTile / kLanes;
constexpr int kBlockVectors = kBlock / kLanes;
constexpr float kInfinity = __builtin_inff();

template <class T>
INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class T>
INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// A row's last, partial vector is rare. Inlined everywhere, it would double the time to compile.
NEVER_INLINE Floats load_tail(const float* x, int count, float fill) {
  Floats values = splat(fill);
  for (int i = 0; i < count; ++i) values[i] = x[i];
  return values;
}

NEVER_INLINE void store_tail(float* x, int count, Floats values) {
  for (int i = 0; i < count; ++i) x[i] = values[i];
}

// The vector at x[at] of a row of `width` values, with `fill` past the end.
INLINE Floats load_within(const float* x, int at, int width, float fill = 0) {
  if (__builtin_expect(at + kLanes <= width, 1)) return load<Floats>(x + at);
  return at < width ? load_tail(x + at, width - at, fill) : splat(fill);
}

INLINE void store_within(float* x, int at, int width, Floats values) {
  if (__builtin_expect(at + kLanes <= width, 1)) return store(x + at, values);
  if (at < width) store_tail(x + at, width - at, values);
}

// Adding 1.5 * 2^23 pushes the fraction out of the mantissa. Needs |x| < 2^22.
INLINE Ints nearest(Floats x) { return Ints(Words(x + 12582912.f) - 0x4b400000); }

INLINE Floats round_to_bf16(Floats x) {
  return Floats((Words(x) + 0x7fff + ((Words(x) >> 16) & 1)) & 0xffff0000);
}

// Rounds to nearest even, and saturates so that the cache never holds an infinity.
INLINE Halves to_f16(Floats x) {
  Floats size = smaller(magnitude(x), splat(65504.f));
  Words normal = (Words(size) - (112 << 23) + 0xfff + ((Words(size) >> 13) & 1)) >> 13;
  Words subnormal = Words(size + 0.5f) - 0x3f000000;
  Words bits = size < 0x1p-14f ? subnormal : normal;
  return __builtin_convertvector(bits | ((Words(x) >> 16) & 0x8000), Halves);
}

// Lane i takes the value of lane i ^ Distance.
template <int Distance, class V, int... Lane>
INLINE V exchange(V x, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(x, Ints{(Lane ^ Distance)...});
#endif
}

template <int Distance, class V>
INLINE V exchange(V x) {
  return exchange<Distance>(x, std::make_integer_sequence<int, kLanes>{});
}

template <int Distance = kLanes / 2, class V>
INLINE auto lane_sum(V x) {
  if constexpr (Distance == 0) {
    return +x[0];
  } else {
    return lane_sum<Distance / 2>(x + exchange<Distance>(x));
  }
}

template <int Distance = kLanes / 2>
INLINE float lane_max(Floats x) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return lane_max<Distance / 2>(larger(x, exchange<Distance>(x)));
  }
}

// Calls body.operator()<count>() for a count in [1, Most] that is known only at run time.
template <int Most, class Body>
INLINE void with_count(int count, Body&& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, body);
  }
  body.template operator()<Most>();
}

template <class Body>
INLINE void with_format(Format format, Body&& body) {
  with_count<kFormats>(int(format) + 1,
                       [&]<int Number>() ALWAYS_INLINE { body.template operator()<Format(Number - 1)>(); });
}

// The first format whose Key is the same type. Formats share code through it, which keeps compiling quick.
template <template <Format> class Key, Format format, int Other = 0>
constexpr Format first_alike() {
  if constexpr (std::is_same_v<Key<format>, Key<Format(Other)>>) {
    return Format(Other);
  } else {
    return first_alike<Key, format, Other + 1>();
  }
}

}  // namespace
}  // namespace foredraft
