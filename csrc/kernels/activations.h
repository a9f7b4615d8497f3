// Rounds activations, once for each multiplication, to the form that the linear kernels broadcast.
#pragma once

#include "hadamard.h"

namespace foredraft {
namespace {

struct ByteBlock {
  int8_t levels[kBlock];
  float scale;
  int32_t offset;  // cancels the zero point of the weights
};

#ifdef HAS_BF16_DOT
using RealValue = uint16_t;
#else
using RealValue = float;
#endif

struct RealBlock {
  RealValue values[kBlock];
};

static_assert(sizeof(ByteBlock) <= kPreparedBytes && sizeof(RealBlock) <= kPreparedBytes);

// The finest step that the instruction set's dot product allows.
//
// Without a 32-bit byte dot product, widening costs as much as multiplying. So the kernel adds four
// products in 16 bits before it widens: those of inputs 2i, 2i + 1, 2i + 16 and 2i + 17. Weights
// are at most 255, so the sum fits if the positive levels among the four total at most 128, and the
// negative ones too. Rounding can add 2 to either total.
INLINE float step_of(const Floats (&x)[kBlockVectors]) {
  Floats most = {};
  if constexpr (kSumsIn16Bits) {
    UNROLL for (int v = 0; v < kBlockVectors / 2; ++v) {
      Floats a = x[v], b = x[v + kBlockVectors / 2], sum = a + b, size = magnitude(a) + magnitude(b);
      most = larger(most, size + exchange<1>(size) + magnitude(sum + exchange<1>(sum)));
    }
    return lane_max(most) / (2 * 126);
  }
  UNROLL for (Floats vector : x) most = larger(most, magnitude(vector));
  return lane_max(most) / 127;
}

INLINE void quantize_block(Floats (&x)[kBlockVectors], bool remainder, int weight_zero, ByteBlock& out) {
  hadamard(x);
  float step = step_of(x), inverse = step > 1e-30f ? 1 / step : 0;
  if (remainder) {
    UNROLL for (Floats& vector : x) vector -= to_floats(nearest(vector * inverse)) * step;
    step = step_of(x), inverse = step > 1e-30f ? 1 / step : 0;
  }
  Words total = {};
  UNROLL for (int v = 0; v < kBlockVectors; ++v) {
    Ints levels = nearest(x[v] * inverse);
    store(out.levels + v * kLanes, narrow_to_bytes(levels));
    total += Words(levels);
  }
  out.scale = step / kBlock;  // undoes the growth under two Hadamard transforms
  out.offset = int32_t(lane_sum(total) * uint32_t(-weight_zero));
}

INLINE void round_block(const Floats (&x)[kBlockVectors], bool remainder, RealBlock& out) {
  UNROLL for (int v = 0; v < kBlockVectors; ++v) {
#ifdef HAS_BF16_DOT
    Floats rounded = round_to_bf16(remainder ? x[v] - round_to_bf16(x[v]) : x[v]);
    store(out.values + v * kLanes, __builtin_convertvector(Words(rounded) >> 16, Halves));
#else
    store(out.values + v * kLanes, remainder ? Floats{} : x[v]);
#endif
  }
}

void prepare(const Term* terms, int count, int inputs, int begin, int end, Format format, uint8_t* prepared) {
  const int weight_zero = format == Format::q8 ? kByteZero : 8;
  for (int term = 0; term < count; ++term) {
    for (int block = begin; block < end; ++block) {
      Floats x[kBlockVectors];
      UNROLL for (int v = 0; v < kBlockVectors; ++v) {
        x[v] = load_within(terms[term].values, block * kBlock + v * kLanes, inputs);
      }
      const size_t index = size_t(block) * count + term;
      if (format == Format::bf16) {
        round_block(x, terms[term].remainder, reinterpret_cast<RealBlock*>(prepared)[index]);
      } else {
        quantize_block(x, terms[term].remainder, weight_zero, reinterpret_cast<ByteBlock*>(prepared)[index]);
      }
    }
  }
}

}  // namespace
}  // namespace foredraft
