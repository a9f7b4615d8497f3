#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace foredraft {

// Runs numbered tasks on the calling thread and some workers.
//
// Each thread starts on a contiguous share, which keeps its reading sequential, and then takes
// tasks from the far end of the others' shares, so fast cores do more than slow ones. Nobody waits for a
// thread that has not begun a task. A worker that another process displaces in the middle of one
// finishes it on the caller's core.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return int(shares_.size()); }

  // Calls task(index, thread) for each index below `count`. Tasks must not throw. One caller at a time.
  template <class Task>
  void run(int count, const Task& task) {
    dispatch(count, &task, [](const void* task, int index, int thread) {
      (*static_cast<const Task*>(task))(index, thread);
    });
  }

  // A forked child inherits no workers. Call before `run` so that it works alone.
  void notice_fork();

 private:
  using Invoke = void (*)(const void* task, int index, int thread);

  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};    // next index, and one past the last in the high half
    std::atomic<bool> at_work{false};  // its worker may hold tasks
  };

  // Where threads sleep until a condition holds.
  struct Waiters {
    template <class Ready>
    void sleep_until(Ready ready);
    void wake();

    std::atomic<int> asleep{0};
    std::mutex mutex;
    std::condition_variable signal;
  };

  struct Crew {
    std::vector<std::thread> workers;
    Waiters idle, caller;
  };

  void dispatch(int count, const void* task, Invoke invoke);
  void await_workers();
  std::pair<int, int> claim(int share, bool from_front);
  void drain(int thread);
  void work(int thread);
  void stop();

  std::vector<Share> shares_;
  std::unique_ptr<Crew> crew_;
  long long process_;
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<uint32_t> job_{0};
  std::atomic<int> caller_core_{-1};
  const void* task_ = nullptr;
  Invoke invoke_ = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
};

}  // namespace foredraft
