#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#include "system.h"

namespace foredraft::system {

CpuFeatures cpu_features() {
#if defined(__aarch64__)
  // Older headers have no names for HWCAP_ASIMDDP and HWCAP2_I8MM.
  return {.dot_product = bool(getauxval(AT_HWCAP) >> 20 & 1), .i8mm = bool(getauxval(AT_HWCAP2) >> 13 & 1)};
#else
  return {};
#endif
}

long long process_id() { return getpid(); }

void mark_thread_urgent() {}  // the scheduler moves a busy thread to a fast core by itself

size_t page_size() { return sysconf(_SC_PAGESIZE); }

void* reserve(size_t size, bool huge_pages) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  madvise(start, size, huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);  // fails harmlessly without them
  return start;
}

bool commit(void*, size_t) { return true; }

void discard(void* start, size_t size) { madvise(start, size, MADV_DONTNEED); }

void release(void* start, size_t size) { munmap(start, size); }

}  // namespace foredraft::system
