// AVX-512 with VNNI. avx512_bf16.cpp compiles this again for CPUs that also multiply bf16.
#ifndef INTRINSICS_EMULATED
#include <immintrin.h>
#endif

constexpr int kLanes = 16;
#include "../kernels/vector.h"

namespace foredraft {
namespace {

constexpr int kAccumulators = 16;
constexpr int kByteRows = 16;
constexpr int kRealRows = 16;
constexpr int kByteZero = 128;
constexpr bool kSumsIn16Bits = false;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats widen_f16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE Floats widen_bf16(const void* from) {
  return Floats(Words(_mm512_cvtepu16_epi32(load<__m256i>(from))) << 16);
}
INLINE Bytes narrow_to_bytes(Ints x) { return __builtin_convertvector(x, Bytes); }

#ifdef HAS_BF16_DOT
INLINE Floats bf16_dot(Floats total, Words w, Words x) {
  return _mm512_dpbf16_ps(total, __m512bh(w), __m512bh(x));
}
#endif

struct ByteDot {
  Ints total;

  INLINE void add(Words w, Words x, Words w2, Words x2) {
    __m512i first = _mm512_dpbusd_epi32(__m512i(total), __m512i(w), __m512i(x));
    total = Ints(_mm512_dpbusd_epi32(first, __m512i(w2), __m512i(x2)));
  }
  INLINE void widen() {}
};

}  // namespace
}  // namespace foredraft

#include "../kernels/table.h"

namespace foredraft {
#ifdef HAS_BF16_DOT
extern constexpr Kernels kAvx512Bf16 = kernels_named("avx512");
#else
extern constexpr Kernels kAvx512 = kernels_named("avx512");
#endif
}  // namespace foredraft
