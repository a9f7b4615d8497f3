// What one forward pass works on: buffers of rows, and where each row sits in the KV cache.
#pragma once

#include <cstddef>
#include <vector>

namespace foredraft {

struct Buffer {
  float* row(int index) const { return data + index * stride; }

  float* data;
  int rows;
  int width;
  size_t stride;
};

// A sequence's slots hold its committed tokens, then its uncommitted ones, which form a tree.
struct SequenceRows {
  std::vector<int> pages;
  int committed;
  std::vector<int> parents;  // for each uncommitted slot, an earlier one, or -1 for the last committed
  int fresh;                 // how many of those, from the end, this pass computes
};

struct Pass {
  struct Row {
    int position() const { return prefix + int(branch.size()) - 1; }

    int sequence;
    int slot;
    int prefix;               // it sees the slots below this,
    std::vector<int> branch;  // and then these
  };

  // Rows outside any sequence, for a program without attention.
  explicit Pass(int count);
  explicit Pass(std::vector<SequenceRows> sequences);

  int count;
  std::vector<SequenceRows> sequences;
  std::vector<Row> rows;
};

}  // namespace foredraft
