// Packs checkpoint weights into tiles in which a lane is an output channel.
//
// By bits a weight, the lines of a block hold:
//   32    input i in line i
//   16    bf16: inputs 2i and 2i + 1 in line i. f16: input i in half-line i
//   1-8   inputs 4i to 4i + 3 in the bytes of a word, where levels.h's `low_field` and `high_field` say.
//         Scales and mins of 16 bits follow, unless the block is in a superblock.
//
// The head of a superblock holds:
//   - a half-line of f16 factors for the scales, and one for any mins;
//   - each block's integer scales and then its mins, end to end in a channel's words;
//   - with a grid, lines with the indices' high bits, in the same bytes as their low bits;
//   - with a grid, each block's lines of low bits, with indices 0, 2, 1 and 3 in a word, and its line of
//   signs.
#pragma once

#include "gguf_blocks.h"
#include "levels.h"

namespace foredraft {
namespace {

using Column = Floats[kBlock];  // a block's inputs for kLanes channels

NEVER_INLINE Floats read_tail(const uint16_t* from, Dtype dtype, int count) {
  uint16_t tail[kLanes] = {};
  for (int i = 0; i < count; ++i) tail[i] = load<uint16_t>(from + i);
  return dtype == Dtype::bf16 ? widen_bf16(tail) : widen_f16(tail);
}

INLINE Floats read_weights(const void* row, Dtype dtype, int at, int inputs) {
  if (dtype == Dtype::f32) return load_within(static_cast<const float*>(row), at, inputs);
  const uint16_t* from = static_cast<const uint16_t*>(row) + at;
  if (__builtin_expect(at + kLanes > inputs, 0)) return read_tail(from, dtype, inputs - at);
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
    __builtin_prefetch(static_cast<const char*>(rows[c]) + ahead);
  }
  for (int k = 0; k < kBlock; k += kLanes) {
    Floats square[kLanes];
    UNROLL for (int c = 0; c < kLanes; ++c) { square[c] = read_weights(rows[c], dtype, at + k, inputs); }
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

// The least scale at which neither half of a block is longer than activations.h allows.
INLINE Floats least_scale(const Column& x) {
  Floats squares[2] = {};
  for (int i = 0; i < kBlock; ++i) squares[i / 2 % 2] = multiply_add(x[i], x[i], squares[i / 2 % 2]);
  Floats length = larger(squares[0], squares[1]);
  for (int c = 0; c < kLanes; ++c) length[c] = __builtin_sqrtf(length[c]);
  return length / kWeightLength;
}

template <Format format>
INLINE void quantize_column(Column& x, Levels& out) {
  constexpr int half = Sums<format>::layout.zero;
  hadamard_across(x);
  Floats scale = choose_scale<half>(x);
  if constexpr (Sums<format>::by_length && half == 128) scale = larger(scale, least_scale(x));
  out.scale = round_to_bf16(scale);
  const Floats inverse = inverse_or_zero(out.scale);
  for (int i = 0; i < 8; ++i) {
    out.lines[i] = Words{};
    UNROLL for (int j = 0; j < 4; ++j) {
      out.lines[i] |= Words((level<half>(x[4 * i + j], inverse) + Sums<format>::zero) & 0xff) << (8 * j);
    }
  }
}

INLINE void add_to_line(uint8_t* lines, int line, Words bits) {
  store(lines + line * kLine, load<Words>(lines + line * kLine) | bits);
}

// In these, `block` and `head` point to the first channel's word, and start as zeros.
template <int Bits>
INLINE void store_levels(const Levels& levels, uint8_t* block) {
  UNROLL for (int i = 0; i < kLines; ++i) {
    const Field low = low_field(Bits, i), high = high_field(Bits, i);
    add_to_line(block, low.line, (levels.lines[i] & low.mask()) << low.shift);
    if (high.width) add_to_line(block, high.line, (levels.lines[i] >> low.width & high.mask()) << high.shift);
  }
}

INLINE void store_integer_scales(const Levels& levels, const Layout& layout, int j, uint8_t* head) {
  const int count = layout.scales_and_mins(), width = layout.superblock.scale_bits;
  for (int n = 0; width && n < count; ++n) {
    const int bit = (j * count + n) * width;
    add_to_line(head, bit / 32, levels.integers[n] << bit % 32);
    if (bit % 32 + width > 32) add_to_line(head, bit / 32 + 1, levels.integers[n] >> (32 - bit % 32));
  }
}

template <int EntryWeights>
INLINE Words signs_in_grid_order(Words signs) {
  Words ordered = {};
  UNROLL for (int place = 0; place < kBlock; ++place) {
    const int byte = place % 4, nibble = place / 4 % 2, line = place / 8;
    ordered |= (signs >> grid_input(EntryWeights, place) & 1) << (8 * byte + 4 * nibble + 3 - line);
  }
  return ordered;
}

INLINE void store_indices(const Levels& levels, const Grid& grid, int j, uint8_t* head) {
  const int first = grid.high_lines() + j * grid.block_lines();
  for (int n = 0; n < 4 * grid.index_lines(); ++n) {
    const int shift = n % 2 * 16 + n / 2 % 2 * 8, bit = (j * grid.index_lines() + n / 4) * grid.high_bits();
    add_to_line(head, first + n / 4, (levels.lines[n] & 0xff) << shift);
    if (grid.high_bits()) add_to_line(head, bit / 8, levels.lines[n] >> 8 << (shift + bit % 8));
  }
  if (grid.shared_sign) return;
  add_to_line(
      head, first + grid.index_lines(),
      grid.weights == 4 ? signs_in_grid_order<4>(levels.signs) : signs_in_grid_order<8>(levels.signs));
}

// Block j of the superblock at `head`. A lone block is a superblock with an empty head.
INLINE void store_block(const Levels& levels, const Layout& layout, int j, int channel, uint8_t* head) {
  uint8_t* block = head + layout.head_bytes() + j * layout.block_bytes();
  if (layout.has_grid()) {
    store_indices(levels, layout.grid, j, head + layout.scale_bytes() + 4 * channel);
  } else {
    with_count<8>(layout.bits,
                  [&]<int Bits>() ALWAYS_INLINE { store_levels<Bits>(levels, block + 4 * channel); });
  }
  store_integer_scales(levels, layout, j, head + layout.factor_bytes() + 4 * channel);
  if (j > 0) return;
  uint8_t* halves = (layout.has_superblocks() ? head : block + layout.bits * kLine) + 2 * channel;
  store(halves,
        layout.rotated ? __builtin_convertvector(Words(levels.scale) >> 16, Halves) : to_f16(levels.scale));
  if (layout.min || (layout.scales == 2 && !layout.has_superblocks())) {
    store(halves + 2 * kTile, to_f16(levels.second));
  }
}

INLINE void store_reals(const Column& x, Format format, uint8_t* block, int channel) {
  for (int i = 0; i < kBlock; ++i) {
    if (format == Format::f32) store(block + i * kLine + 4 * channel, x[i]);
    if (format == Format::f16) store(block + 2 * (i * kTile + channel), to_f16(x[i]));
    if (format == Format::bf16 && i % 2) {
      store(block + i / 2 * kLine + 4 * channel,
            Words(round_to_bf16(x[i - 1])) >> 16 | Words(round_to_bf16(x[i])));
    }
  }
}

bool pack_tile(const void* const* rows, Dtype dtype, const uint16_t* grid, int inputs, Format format,
               uint8_t* tile) {
  const Layout layout = kLayouts[int(format)];
  const bool from_levels = layout.quantized() && !layout.rotated;
  Words largest = {};
  for (int at = 0, j = 0; at < inputs; at += kBlock) {
    if (j == 0 && layout.quantized()) __builtin_memset(tile, 0, layout.superblock_bytes());
    for (int channel = 0; channel < kTile; channel += kLanes) {
      Levels levels = {{}, {}, {}, {}, {}};
      if (from_levels) {
        read_levels(rows + channel, dtype, grid, at, levels);
        largest = larger(largest, larger(Words(magnitude(levels.scale)), Words(magnitude(levels.second))));
      } else {
        Column x;
        read_column(rows + channel, dtype, at, inputs, x);
        for (Floats value : x) largest = larger(largest, Words(magnitude(value)));
        if (format == Format::q8) quantize_column<Format::q8>(x, levels);
        if (format == Format::q6) quantize_column<Format::q6>(x, levels);
        if (format == Format::q4) quantize_column<Format::q4>(x, levels);
        if (!layout.quantized()) store_reals(x, format, tile, channel);
      }
      if (layout.quantized()) store_block(levels, layout, j, channel, tile);
    }
    if (++j == layout.superblock.blocks) j = 0, tile += layout.superblock_bytes();
  }
  const float most = from_levels || format == Format::f16 ? 65504.f : 0x1p60f;  // whose square is finite
  return lane_sum(Ints(largest > Words(splat(most)))) == 0;
}

}  // namespace
}  // namespace foredraft
