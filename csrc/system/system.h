// All that differs between operating systems. CMakeLists.txt compiles one of the files beside this.
#pragma once

#include <cstddef>
#include <thread>

namespace foredraft::system {

// What only the system can tell. On x86-64, the rest comes from the CPUID instruction.
struct CpuFeatures {
  bool dot_product = false, i8mm = false;  // Arm's
  bool avx512_on_demand = false;           // its registers are enabled only when a thread first uses them
};
CpuFeatures cpu_features();

// Changes in a forked child.
long long process_id();
// Asks that the calling thread be kept on the fast cores, at full speed.
void mark_thread_urgent();

// Linux keeps a queue of threads for each core, and is slow to move one that has just run. Elsewhere a core
// that falls idle takes a waiting thread, and these do nothing. No thread stays tied to a core.
int current_core();                    // or -1
bool lend_core(std::thread& thread);   // moves it to this core, if it is not running on any
void leave_core(int to, int threads);  // for `to` or else any other, if there are cores for all the threads

// Memory is first reserved as addresses, then committed, and takes room only once it is written. Linux and
// macOS need no committing. Windows counts all that is committed against a limit, written or not.
size_t page_size();
void* reserve(size_t size, bool huge_pages);  // zeroed, or null
bool commit(void* start, size_t size);        // makes any part of it usable
void discard(void* start, size_t size);       // whole pages, which stay usable but lose their contents
void release(void* start, size_t size);       // all that `reserve` returned

}  // namespace foredraft::system
