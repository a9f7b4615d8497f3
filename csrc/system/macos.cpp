#include <pthread/qos.h>
#include <sys/mman.h>
#include <sys/sysctl.h>
#include <unistd.h>

#include "system.h"

namespace foredraft::system {
namespace {

bool has(const char* feature) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value;
}

}  // namespace

CpuFeatures cpu_features() {
  return {.dot_product = has("hw.optional.arm64"),  // all Apple silicon has it
          .i8mm = has("hw.optional.arm.FEAT_I8MM"),
          .avx512_on_demand = has("hw.optional.avx512bw")};
}

long long process_id() { return getpid(); }

void mark_thread_urgent() { pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0); }

int current_core() { return -1; }
bool lend_core(std::thread&) { return false; }
void leave_core(int, int) {}

size_t page_size() { return getpagesize(); }  // 16 kB on Apple silicon

void* reserve(size_t size, bool) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  return start == MAP_FAILED ? nullptr : start;
}

bool commit(void*, size_t) { return true; }

// madvise leaves the pages charged to the process here, so fresh ones are mapped over them.
void discard(void* start, size_t size) {
  mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0);
}

void release(void* start, size_t size) { munmap(start, size); }

}  // namespace foredraft::system
