#include "processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace foredraft {

extern const Kernels kAvx512Bf16, kAvx512, kAvx2, kNeon, kPortable;

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#if defined(__x86_64__)
  // Older compilers have no names for these two features.
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c >> 29 & 1);
  bool bf16 = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
  bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                __builtin_cpu_supports("avx512vnni");
#ifdef AVX512_EMULATED
  avx512 = bf16 = avx2;
#endif
  if (avx512 && bf16) supported.push_back(&kAvx512Bf16);
  if (avx512) supported.push_back(&kAvx512);
  if (avx2) supported.push_back(&kAvx2);
#elif defined(__aarch64__) && defined(__APPLE__)
  supported.push_back(&kNeon);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) supported.push_back(&kNeon);
#endif
  supported.push_back(&kPortable);
  return supported;
}

const Kernels& kernels_for(const std::string& isa) {
  for (const Kernels* kernels : supported_kernels()) {
    if (isa == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + isa);
}

}  // namespace foredraft
