// A tile of packed weights times some rows of activations.
//
// Each block is applied to every row before the next is touched, so the weights stream from memory
// at an even pace and the arithmetic of extra rows hides behind the reading.
#pragma once

#include "activations.h"

namespace foredraft {
namespace {

// Measured on Zen 3: one row is a tenth slower at the longer distance, and six rows at the shorter.
template <int Rows>
INLINE void prefetch_ahead(const uint8_t* from) {
  __builtin_prefetch(from + (Rows == 1 ? 1152 : Rows == 2 ? 2048 : 3072));
}

INLINE Words splat_word(const void* from) { return load<uint32_t>(from) + Words{}; }

template <Format format, int Rows, bool Prefetch>
INLINE void multiply_block(const uint8_t* block, const ByteBlock* x, float* sums) {
  ByteDot dots[Rows][kTileVectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (ByteDot& dot : dots[r]) dot.total = Ints(splat_word(&x[r].offset));
  }
  UNROLL for (int line = 0; line < 4; ++line) {
    if constexpr (Prefetch) {
      UNROLL for (size_t at = 64 * line; at < kBlockBytes[int(format)]; at += 256)
          prefetch_ahead<Rows>(block + at);
    }
    Words early[kTileVectors], late[kTileVectors];  // inputs 4 * line onwards, and 16 later
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      Words words = load<Words>(block + 64 * line + sizeof(Words) * v);
      if constexpr (format == Format::q8) {
        early[v] = words;
        late[v] = load<Words>(block + 64 * (line + 4) + sizeof(Words) * v);
      } else {
        early[v] = words & 0x0f0f0f0f;
        late[v] = (words >> 4) & 0x0f0f0f0f;
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      Words x_early = splat_word(x[r].levels + 4 * line), x_late = splat_word(x[r].levels + 4 * line + 16);
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        dots[r][v].add(early[v], x_early, late[v], x_late);
        if (format == Format::q8 || line == 3) dots[r][v].widen();
      }
    }
  }
  const uint8_t* scales = block + kBlockBytes[int(format)] - 2 * kTile;
  UNROLL for (int v = 0; v < kTileVectors; ++v) {
    Floats scale = widen_bf16(scales + sizeof(Halves) * v);
    UNROLL for (int r = 0; r < Rows; ++r) {
      float* sum = sums + r * kTile + v * kLanes;
      store(sum, multiply_add(to_floats(dots[r][v].total), scale * x[r].scale, load<Floats>(sum)));
    }
  }
}

template <Format, int Rows, bool Prefetch>
INLINE void multiply_block(const uint8_t* block, const RealBlock* x, float* sums) {
  Floats dots[Rows][kTileVectors] = {};
  UNROLL for (int line = 0; line < 16; ++line) {
    if constexpr (Prefetch) prefetch_ahead<Rows>(block + 64 * line);
#ifdef HAS_BF16_DOT
    UNROLL for (int r = 0; r < Rows; ++r) {
      dots[r][0] = bf16_dot(dots[r][0], load<Words>(block + 64 * line), splat_word(x[r].values + 2 * line));
    }
#else
    UNROLL for (int odd = 0; odd < 2; ++odd) {
      asm volatile("" : "+r"(block));  // loading the line again leaves its registers for one more row
      Floats weights[kTileVectors];
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        Words words = load<Words>(block + 64 * line + sizeof(Words) * v);
        weights[v] = Floats(odd ? words & 0xffff0000 : words << 16);
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        Floats value = splat(x[r].values[2 * line + odd]);
        UNROLL for (int v = 0; v < kTileVectors; ++v) dots[r][v] =
            multiply_add(weights[v], value, dots[r][v]);
      }
    }
#endif
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      float* sum = sums + r * kTile + v * kLanes;
      store(sum, load<Floats>(sum) + dots[r][v]);
    }
  }
}

// Rows are taken in even groups of at most Most, which is as many as the registers hold.
template <Format format, class Block, int Most>
void multiply_blocks(const uint8_t* tile, int blocks, const uint8_t* prepared, int count, float* sums) {
  const Block* x = reinterpret_cast<const Block*>(prepared);
  const int groups = (count + Most - 1) / Most, size = (count + groups - 1) / groups;
  const int in_larger_groups = (count - groups * (size - 1)) * size;
  with_count<Most>(size, [&]<int Size>() ALWAYS_INLINE {
    for (int block = 0; block < blocks; ++block, tile += kBlockBytes[int(format)], x += count) {
      multiply_block<format, Size, true>(tile, x, sums);
      if constexpr (2 * Size > Most) {  // smaller groups only come alone
        int row = Size;
        for (; row < in_larger_groups; row += Size)
          multiply_block<format, Size, false>(tile, x + row, sums + row * kTile);
        for (; row < count; row += Size - 1)
          multiply_block<format, Size - 1, false>(tile, x + row, sums + row * kTile);
      }
    }
  });
}

void multiply_tile(const uint8_t* tile, int blocks, Format format, const uint8_t* prepared, int count,
                   float* sums) {
  for (int i = 0; i < count * kTile; i += kLanes) store(sums + i, Floats{});
  switch (format) {
    case Format::bf16:
      return multiply_blocks<Format::bf16, RealBlock, kRealRows>(tile, blocks, prepared, count, sums);
    case Format::q8:
      return multiply_blocks<Format::q8, ByteBlock, kByteRows>(tile, blocks, prepared, count, sums);
    case Format::q4:
      return multiply_blocks<Format::q4, ByteBlock, kByteRows>(tile, blocks, prepared, count, sums);
  }
}

}  // namespace
}  // namespace foredraft
