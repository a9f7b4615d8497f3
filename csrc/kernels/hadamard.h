// The Hadamard transform of a block. Weights and activations both pass through it before they are
// quantized: their dot product only grows by kBlock, while an outlier, which would cost its 31
// neighbours most of their precision, is spread thin.
#pragma once

namespace foredraft {
namespace {

// Transforms across N vectors, each lane on its own.
template <int N>
INLINE void hadamard_across(Floats (&x)[N]) {
  UNROLL for (int distance = 1; distance < N; distance *= 2) {
    UNROLL for (int i = 0; i < N; ++i) {
      if (i & distance) continue;
      Floats sum = x[i] + x[i + distance];
      x[i + distance] = x[i] - x[i + distance];
      x[i] = sum;
    }
  }
}

template <int Distance = 1, int... Lane>
INLINE Floats hadamard_within(Floats x, std::integer_sequence<int, Lane...> lanes) {
  if constexpr (Distance == kLanes) {
    return x;
  } else {
    constexpr Words negate = {(Lane & Distance ? 0x80000000u : 0u)...};
    return hadamard_within<2 * Distance>(exchange<Distance>(x) + Floats(Words(x) ^ negate), lanes);
  }
}

// Transforms kBlock consecutive values.
INLINE void hadamard(Floats (&x)[kBlockVectors]) {
  UNROLL for (Floats& vector : x) vector = hadamard_within(vector, std::make_integer_sequence<int, kLanes>{});
  hadamard_across(x);
}

}  // namespace
}  // namespace foredraft
