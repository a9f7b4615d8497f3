// Builds every kernel from the primitives of the including file:
//
//   kAccumulators    float vectors that may stay in registers
//   kVectorsAtOnce   vectors of channels that a linear kernel takes together
//   kByteZero        what a stored 8-bit weight adds to its level
//   add_products     adds each lane's four byte products, weights unsigned if kByteZero is not 0
//   kSumsIn16Bits    whether it adds them in pairs to the lane's halves, which `widen` multiplies and sums
//   multiply_add, widen_f16, widen_bf16, narrow_to_bytes, look_up
//   bf16_dot with HAS_BF16_DOT, dot_two_rows with HAS_MATRIX_DOT, and look_up_halves with HAS_WIDE_LOOK_UP
//   HAS_FEW_REGISTERS chooses the other linear kernel
#pragma once

#include <initializer_list>

#include "attention.h"
#include "gated_delta.h"
#include "linear.h"
#include "pack.h"
#include "rowwise.h"

namespace foredraft {
namespace {

constexpr Kernels kernels_named(const char* name) {
  return {name,        kAttention, pack_tile,    prepare, multiply_tile, rms_norm,
          elementwise, rotate,     chunk_maxima, read,    gated_delta};
}

}  // namespace
}  // namespace foredraft
