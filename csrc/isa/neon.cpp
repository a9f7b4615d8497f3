// NEON with the dot product extension.
#include <arm_neon.h>

constexpr int kLanes = 4;
#include "../kernels/vector.h"

namespace foredraft {
namespace {

constexpr int kAccumulators = 20;
constexpr int kByteRows = 4;
constexpr int kRealRows = 5;
constexpr int kByteZero = 0;  // both operands of the dot product are signed
constexpr bool kSumsIn16Bits = false;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
INLINE Floats widen_f16(const void* from) { return Floats(vcvt_f32_f16(load<float16x4_t>(from))); }
INLINE Floats widen_bf16(const void* from) { return Floats(vshll_n_u16(load<uint16x4_t>(from), 16)); }
INLINE Bytes narrow_to_bytes(Ints x) { return __builtin_convertvector(x, Bytes); }

struct ByteDot {
  Ints total;

  INLINE void add(Words w, Words x, Words w2, Words x2) {
    int32x4_t first = vdotq_s32(int32x4_t(total), int8x16_t(w), int8x16_t(x));
    total = Ints(vdotq_s32(first, int8x16_t(w2), int8x16_t(x2)));
  }
  INLINE void widen() {}
};

}  // namespace
}  // namespace foredraft

#include "../kernels/table.h"

namespace foredraft {
extern constexpr Kernels kNeon = kernels_named("neon");
}
