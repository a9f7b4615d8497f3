// AVX-512BW. avx512_vnni.cpp and avx512_bf16.cpp compile this again for CPUs with more dot products.
#ifndef INTRINSICS_EMULATED
#include <immintrin.h>
#endif

#define HAS_WIDE_LOOK_UP
constexpr int kLanes = 16;
#include "../kernels/vector.h"

namespace foredraft {
namespace {

constexpr int kAccumulators = 16;
constexpr int kVectorsAtOnce = 2;
constexpr int kByteZero = 128;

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

INLINE Words look_up(Table table, Words indices) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(__m128i(table)), __m512i(indices)));
}

// Each half of a word becomes that entry of the table. One permutation reaches 64 entries, and each further
// bit of the index chooses between two results.
template <int Entries>
INLINE Words look_up_halves(const uint16_t* table, Words indices) {
  const __m512i at = __m512i(indices);
  if constexpr (Entries == 64) {
    return Words(_mm512_permutex2var_epi16(load<__m512i>(table), at, load<__m512i>(table + 32)));
  } else {
    return Words(_mm512_mask_blend_epi16(_mm512_test_epi16_mask(at, _mm512_set1_epi16(Entries / 2)),
                                         __m512i(look_up_halves<Entries / 2>(table, indices)),
                                         __m512i(look_up_halves<Entries / 2>(table + Entries / 2, indices))));
  }
}

#ifdef HAS_VNNI
constexpr bool kSumsIn16Bits = false;
INLINE Ints add_products(Ints to, Words w, Words x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(to), __m512i(w), __m512i(x)));
}
INLINE Ints widen(Ints sums, Words) { return sums; }
#else
constexpr bool kSumsIn16Bits = true;
INLINE Ints add_products(Ints to, Words w, Words x) {
  return Ints(_mm512_add_epi16(__m512i(to), _mm512_maddubs_epi16(__m512i(w), __m512i(x))));
}
INLINE Ints widen(Ints sums, Words factors) {
  return Ints(_mm512_madd_epi16(__m512i(sums), __m512i(factors)));
}
#endif

}  // namespace
}  // namespace foredraft

#include "../kernels/table.h"

namespace foredraft {
#ifdef HAS_BF16_DOT
extern constexpr Kernels kAvx512Bf16 = kernels_named("avx512");
#elif defined(HAS_VNNI)
extern constexpr Kernels kAvx512Vnni = kernels_named("avx512");
#else
extern constexpr Kernels kAvx512Bw = kernels_named("avx512bw");
#endif
}  // namespace foredraft
