#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include "system.h"

namespace foredraft::system {

CpuFeatures cpu_features() { return {}; }

long long process_id() { return GetCurrentProcessId(); }

// Windows otherwise moves the threads of a window that is not in front to the efficiency cores.
void mark_thread_urgent() {
  THREAD_POWER_THROTTLING_STATE never = {.Version = THREAD_POWER_THROTTLING_CURRENT_VERSION,
                                         .ControlMask = THREAD_POWER_THROTTLING_EXECUTION_SPEED,
                                         .StateMask = 0};
  SetThreadInformation(GetCurrentThread(), ThreadPowerThrottling, &never, sizeof never);
}

int current_core() { return -1; }
bool lend_core(std::thread&) { return false; }
void leave_core(int, int) {}

size_t page_size() {
  SYSTEM_INFO info;
  GetSystemInfo(&info);
  return info.dwPageSize;
}

// Large pages need a privilege that users lack, and cannot be committed bit by bit.
void* reserve(size_t size, bool) { return VirtualAlloc(nullptr, size, MEM_RESERVE, PAGE_READWRITE); }

bool commit(void* start, size_t size) { return VirtualAlloc(start, size, MEM_COMMIT, PAGE_READWRITE); }

// They stay committed, so that writing them again cannot fail. Unlocking takes them out of the working set.
void discard(void* start, size_t size) {
  VirtualAlloc(start, size, MEM_RESET, PAGE_READWRITE);
  VirtualUnlock(start, size);
}

void release(void* start, size_t) { VirtualFree(start, 0, MEM_RELEASE); }

}  // namespace foredraft::system
