// What both linear kernels need to read a packed block. pack.h has the layout.
#pragma once

#include "activations.h"

namespace foredraft {
namespace {

constexpr int kLines = kBlock / 4;  // of unpacked levels, four inputs to a word

struct Block {
  const uint8_t* lines;
  const float* scales;  // [scale or min][kTile], or null if they follow the lines in 16 bits
};

INLINE Words splat_word(const void* from) { return load<uint32_t>(from) + Words{}; }

// Stops the compiler from reordering loads, or regrouping a sum, which takes more registers than AVX2 has.
template <class Vector>
INLINE void pin([[maybe_unused]] Vector& x) {
#if defined(__AVX2__) && !defined(INTRINSICS_EMULATED)
  asm volatile("" : "+v"(x));
#endif
}

// Where some bits of four levels lie: in each byte of a line, `width` bits from bit `shift`.
struct Field {
  int line, shift, width;

  constexpr uint32_t mask() const { return ((1u << width) - 1) * 0x01010101; }
};

// The low bits of inputs 4i to 4i + 3, and what remains of them. Most levels need only a shift and a mask.
INLINE constexpr Field low_field(int bits, int i) {
  if (bits == 3) return i < 6 ? Field{i / 2, i % 2 * 3, 3} : Field{i - 6, 6, 2};
  const int width = bits == 5 || bits == 6 ? 4 : bits;
  return {i * width / 8, i * width % 8, width};
}

INLINE constexpr Field high_field(int bits, int i) {
  if (bits == 3 && i >= 6) return {2, i, 1};
  if (bits == 5 || bits == 6) return {4 + i * (bits - 4) / 8, i * (bits - 4) % 8, bits - 4};
  return {0, 0, 0};
}

// The levels of inputs 4i to 4i + 3, as bytes. line(n) gives a vector of the block's nth line.
template <Format format, class Line>
INLINE Words levels_of(int i, const Line& line) {
  constexpr Layout layout = kLayouts[int(format)];
  if constexpr (layout.bits == 8) return line(i);
  const Field low = low_field(layout.bits, i), high = high_field(layout.bits, i);
  Words levels = line(low.line) >> low.shift & low.mask();
  if (high.width) {
    const int up = low.width - high.shift;
    levels |= (up > 0 ? line(high.line) << up : line(high.line) >> -up) & high.mask() << low.width;
  }
  if constexpr (layout.has_table()) {
    levels = look_up(load<Table>(&kLayouts[int(format)].table) + uint8_t(Sums<format>::zero), levels);
  }
  return levels;
}

// The kernels take the zero point from the levels, so a min must give it back.
template <Format format>
INLINE Floats centred_min(Floats min, Floats scale) {
  constexpr int zero = kLayouts[int(format)].zero;
  return zero ? min + scale * float(zero) : min;
}

// The nth of a block's scales, which its mins follow.
template <Format format, bool InFloats = kLayouts[int(format)].has_superblocks()>
INLINE Floats scale_of(const Block& block, int n, int channel) {
  constexpr Layout layout = kLayouts[int(format)];
  if constexpr (InFloats) return load<Floats>(block.scales + n * kTile + channel);
  const uint8_t* halves = block.lines + layout.bits * kLine + 2 * channel;
  if constexpr (layout.rotated) return widen_bf16(halves);
  const Floats value = widen_f16(halves + 2 * kTile * n);
  return n < layout.scales ? value : centred_min<format>(value, widen_f16(halves));
}

// The float weights of input i.
template <Format format>
INLINE Floats weights_of(const uint8_t* block, int i, int channel) {
  if constexpr (format == Format::f16) return widen_f16(block + 2 * (i * kTile + channel));
  if constexpr (format == Format::f32) return load<Floats>(block + i * kLine + 4 * channel);
  const Words both = load<Words>(block + i / 2 * kLine + 4 * channel);
  return Floats(i % 2 ? both & 0xffff0000 : both << 16);
}

}  // namespace
}  // namespace foredraft
