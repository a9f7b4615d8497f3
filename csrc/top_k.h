#pragma once

#include <cstdint>

#include "kernels.h"

namespace foredraft {

// The k largest values and their indices, largest first. Ties go to the lowest index; NaN is least.
void top_k(const Kernels& kernels, const float* x, int width, int k, int64_t* indices, float* values);

}  // namespace foredraft
