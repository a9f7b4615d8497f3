// AVX2 with FMA and F16C.
#include <immintrin.h>

constexpr int kLanes = 8;
#include "../kernels/vector.h"

namespace foredraft {
namespace {

constexpr int kAccumulators = 12;
constexpr int kByteRows = 3;
constexpr int kRealRows = 6;
constexpr int kByteZero = 128;
constexpr bool kSumsIn16Bits = true;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats widen_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE Floats widen_bf16(const void* from) {
  return Floats(Words(_mm256_cvtepu16_epi32(load<__m128i>(from))) << 16);
}

INLINE Bytes narrow_to_bytes(Ints x) {
  __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  return Bytes(_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

struct ByteDot {
  Ints total;
  __m256i partial = {};

  INLINE void add(Words w, Words x, Words w2, Words x2) {
    partial = _mm256_add_epi16(partial, _mm256_add_epi16(_mm256_maddubs_epi16(__m256i(w), __m256i(x)),
                                                         _mm256_maddubs_epi16(__m256i(w2), __m256i(x2))));
    asm("" : "+x"(partial));  // stops the compiler from regrouping the sums, which spills registers
  }
  INLINE void widen() {
    total += Ints(_mm256_madd_epi16(partial, _mm256_set1_epi16(1)));
    partial = __m256i{};
    asm("" : "+x"(total));
  }
};

}  // namespace
}  // namespace foredraft

#include "../kernels/table.h"

namespace foredraft {
extern constexpr Kernels kAvx2 = kernels_named("avx2");
}
