#include "top_k.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "processor.h"
#include "require.h"

namespace foredraft {

void top_k(const Kernels& kernels, const float* x, int width, int k, int64_t* indices, float* values) {
  require(k >= 1 && k <= width, "k must be from 1 to the width");
  // At least k values reach the k-th largest chunk maximum, so only chunks that do are searched.
  std::vector<float> maxima(ceil_div(width, kChunk));
  kernels.chunk_maxima(x, width, maxima.data());
  float threshold = -INFINITY;
  if (size_t(k) <= maxima.size()) {
    std::vector<float> largest(k);
    std::partial_sort_copy(maxima.begin(), maxima.end(), largest.begin(), largest.end(), std::greater{});
    threshold = largest.back();
  }
  std::vector<std::pair<float, int>> candidates;  // negated, so that pairs sort in the order wanted
  for (int chunk = 0; chunk < int(maxima.size()); ++chunk) {
    if (maxima[chunk] < threshold) continue;
    for (int i = chunk * kChunk; i < std::min(width, (chunk + 1) * kChunk); ++i) {
      if (!(x[i] < threshold)) candidates.emplace_back(std::isnan(x[i]) ? INFINITY : -x[i], i);
    }
  }
  std::partial_sort(candidates.begin(), candidates.begin() + k, candidates.end());
  for (int i = 0; i < k; ++i) indices[i] = candidates[i].second, values[i] = x[indices[i]];
}

}  // namespace foredraft
