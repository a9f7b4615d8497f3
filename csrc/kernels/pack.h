// Packs checkpoint weights into tiles in which a lane is an output channel.
//
// A block is a run of 64-byte lines, each with one 32-bit word for each of the tile's channels:
//   bf16  line i holds inputs 2i and 2i + 1
//   q8    line i holds inputs 4i to 4i + 3, as level + kByteZero
//   q4    line i holds those inputs in its low nibbles, and the ones 16 later in its high, as level + 8
#pragma once

#include "hadamard.h"

namespace foredraft {
namespace {

using Column = Floats[kBlock];  // a block's inputs for kLanes channels

INLINE Floats read_weights(const void* row, Dtype dtype, int at, int inputs) {
  if (dtype == Dtype::f32) return load_within(static_cast<const float*>(row), at, inputs);
  const uint16_t* from = static_cast<const uint16_t*>(row) + at;
  uint16_t tail[kLanes] = {};
  if (at + kLanes > inputs) {
    for (int i = 0; at + i < inputs; ++i) tail[i] = load<uint16_t>(from + i);
    from = tail;
  }
  return dtype == Dtype::bf16 ? widen_bf16(from) : widen_f16(from);
}

// Swaps the off-diagonal squares of side Distance, then of half that, and so on.
template <int Distance = kLanes / 2, int... Lane>
INLINE void transpose(Floats* x, std::integer_sequence<int, Lane...> lanes) {
  if constexpr (Distance > 0) {
    constexpr Ints upper = {(Lane & Distance ? -1 : 0)...};
    UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i & Distance) continue;
      Floats a = x[i], b = x[i + Distance];
      x[i] = upper ? exchange<Distance>(b) : a;
      x[i + Distance] = upper ? b : exchange<Distance>(a);
    }
    transpose<Distance / 2>(x, lanes);
  }
}

INLINE void read_column(const void* const* rows, Dtype dtype, int at, int inputs, Column& column) {
  const size_t ahead = size_t(at + 4 * kBlock) * (dtype == Dtype::f32 ? 4 : 2);
  for (int c = 0; c < kLanes; ++c) {
    if (rows[c]) __builtin_prefetch(static_cast<const char*>(rows[c]) + ahead);
  }
  for (int k = 0; k < kBlock; k += kLanes) {
    Floats square[kLanes];
    UNROLL for (int c = 0; c < kLanes; ++c) {
      square[c] = rows[c] ? read_weights(rows[c], dtype, at + k, inputs) : Floats{};
    }
    transpose(square, std::make_integer_sequence<int, kLanes>{});
    UNROLL for (int c = 0; c < kLanes; ++c) column[k + c] = square[c];
  }
}

INLINE Floats inverse_or_zero(Floats x) { return magnitude(x) > 1e-30f ? 1.f / x : Floats{}; }

template <int Half>
INLINE Ints level(Floats x, Floats inverse_scale) {
  return nearest(smaller(larger(x * inverse_scale, splat(-Half)), splat(Half - 1)));
}

// A scale for levels in [-Half, Half). The extreme weight goes to the negative side, which has one
// level more. With few levels, clipping it a little often lowers the error, so several are tried.
template <int Half>
INLINE Floats choose_scale(const Column& x) {
  Floats high = {}, low = {};
  for (Floats value : x) high = larger(high, value), low = smaller(low, value);
  if constexpr (Half == 128) return larger(high, -low) / 127.f;
  Floats extreme = high > -low ? high : low, best = {}, best_fit = {};
  for (float reach : {-0.9f, -0.6f, -0.3f, 0.f, 0.3f, 0.6f, 0.9f, 1.3f}) {
    Floats inverse = -(Half + reach) * inverse_or_zero(extreme), cross = {}, square = {};
    for (Floats value : x) {
      Floats rounded = to_floats(level<Half>(value, inverse));
      cross = multiply_add(rounded, value, cross);
      square = multiply_add(rounded, rounded, square);
    }
    Floats scale = cross * inverse_or_zero(square), fit = scale * cross;  // least squares
    best = fit > best_fit ? scale : best;
    best_fit = larger(fit, best_fit);
  }
  return best;
}

// Rounds a column to levels + zero, four inputs to a word, and stores its scales.
template <int Half>
INLINE void quantize_column(Column& x, int zero, Words (&words)[8], uint8_t* scales) {
  hadamard_across(x);
  Floats scale = round_to_bf16(choose_scale<Half>(x)), inverse = inverse_or_zero(scale);
  store(scales, __builtin_convertvector(Words(scale) >> 16, Halves));
  for (int i = 0; i < 8; ++i) {
    words[i] = Words{};
    UNROLL for (int j = 0; j < 4; ++j) {
      words[i] |= Words((level<Half>(x[4 * i + j], inverse) + zero) & 0xff) << (8 * j);
    }
  }
}

bool pack_tile(const void* const* rows, Dtype dtype, int inputs, Format format, uint8_t* tile) {
  const size_t block_bytes = kBlockBytes[int(format)];
  Words largest = {};
  for (int at = 0; at < inputs; at += kBlock, tile += block_bytes) {
    for (int channel = 0; channel < kTile; channel += kLanes) {
      Column x;
      read_column(rows + channel, dtype, at, inputs, x);
      for (Floats value : x) largest = larger(largest, Words(magnitude(value)));
      uint8_t* lines = tile + 4 * channel;
      uint8_t* scales = tile + block_bytes - 2 * (kTile - channel);
      Words words[8];
      if (format == Format::bf16) {
        for (int i = 0; i < 16; ++i) {
          store(lines + 64 * i, Words(round_to_bf16(x[2 * i])) >> 16 | Words(round_to_bf16(x[2 * i + 1])));
        }
      } else if (format == Format::q8) {
        quantize_column<128>(x, kByteZero, words, scales);
        for (int i = 0; i < 8; ++i) store(lines + 64 * i, words[i]);
      } else {
        quantize_column<8>(x, 8, words, scales);
        for (int i = 0; i < 4; ++i) store(lines + 64 * i, words[i] | words[i + 4] << 4);
      }
    }
  }
  return lane_sum(Ints(largest >= 0x7f800000)) == 0;
}

}  // namespace
}  // namespace foredraft
