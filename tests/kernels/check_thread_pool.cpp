// Checks the thread pool with a slow thread, with two callers, and with more threads than cores.
#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "fair_mutex.h"
#include "thread_pool.h"

using namespace foredraft;

namespace {

void check(bool holds, const char* what) {
  if (holds) return;
  std::printf("FAILED: %s\n", what);
  std::exit(1);
}

// Waits for the other threads, however long a loaded machine makes them take.
template <class Ready>
void await(Ready ready, const char* what) {
  for (int waits = 0; !ready(); ++waits) {
    check(waits < 300'000, what);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

// The slow thread stays in its first task until the other has done all but a quarter of one share.
void check_slow_thread(int slow) {
  constexpr int kTasks = 64;
  ThreadPool pool(2);
  std::atomic<int> done[2] = {0, 0};
  std::atomic<bool> began = false;
  pool.run(kTasks, [&](int, int thread) {
    if (thread == slow) {
      began = true;
      await([&] { return done[1 - slow] >= kTasks - kTasks / 8; }, "tasks were left to a slow thread");
    } else {
      await([&] { return bool(began); }, "a thread took no task");
    }
    ++done[thread];
  });
  check(done[0] + done[1] == kTasks, "a dispatch ended before its tasks");
}

void check_two_callers(int threads) {
  ThreadPool pool(threads);
  FairMutex in_use;
  auto call = [&] {
    for (int count = 0; count < 300; ++count) {
      std::vector<int> runs(count);
      std::lock_guard lock(in_use);
      pool.run(count, [&](int task, int) {
        if (task == count / 2) std::this_thread::sleep_for(std::chrono::microseconds(50));
        ++runs[task];
      });
      for (int times : runs) check(times == 1, "a task did not run exactly once");
    }
  };
  std::thread other(call);
  call();
  other.join();
}

}  // namespace

int main() {
  check_slow_thread(0), check_slow_thread(1);
  check_two_callers(2), check_two_callers(5);
}
