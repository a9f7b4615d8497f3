#include <pthread.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include <mutex>

#include "system.h"

namespace foredraft::system {
namespace {

// A thread moves when its affinity leaves out its core, and stays when the affinity is put back.
template <class Narrow>
bool move_thread(pthread_t thread, Narrow narrow) {
  static std::mutex moving;  // or one move could take another's narrow affinity for the real one
  const std::unique_lock lock(moving, std::try_to_lock);
  cpu_set_t allowed;
  if (!lock || pthread_getaffinity_np(thread, sizeof allowed, &allowed)) return false;
  cpu_set_t cores = allowed;
  if (!narrow(cores) || pthread_setaffinity_np(thread, sizeof cores, &cores)) return false;
  return pthread_setaffinity_np(thread, sizeof allowed, &allowed) == 0;
}

bool keep_only(int core, cpu_set_t& cores) {
  if (core < 0 || !CPU_ISSET(core, &cores)) return false;
  CPU_ZERO(&cores);
  CPU_SET(core, &cores);
  return true;
}

}  // namespace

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

int current_core() { return sched_getcpu(); }

bool lend_core(std::thread& thread) {
  clockid_t clock;  // of its CPU time, which counts nanoseconds while it runs
  timespec first, second;
  if (pthread_getcpuclockid(thread.native_handle(), &clock)) return false;
  if (clock_gettime(clock, &first) || clock_gettime(clock, &second)) return false;
  if (first.tv_nsec != second.tv_nsec) return false;
  return move_thread(thread.native_handle(),
                     [](cpu_set_t& cores) { return keep_only(current_core(), cores); });
}

void leave_core(int to, int threads) {
  move_thread(pthread_self(), [=](cpu_set_t& cores) {
    if (CPU_COUNT(&cores) < threads) return false;
    CPU_CLR(current_core(), &cores);
    keep_only(to, cores);
    return true;
  });
}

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
