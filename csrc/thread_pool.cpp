#include "thread_pool.h"

#include <chrono>

#include "require.h"
#include "system/system.h"

namespace foredraft {
namespace {

// Workers outlast the Python between two passes. The caller waits only for tasks under way, so a
// longer wait means that their thread has lost its core, and sleeping offers it this one.
constexpr int kWorkerSpinMicroseconds = 500;
constexpr int kCallerSpinMicroseconds = 100;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <class Ready>
void ThreadPool::Waiters::wait(int spin_microseconds, bool yields, Ready ready) {
  using Clock = std::chrono::steady_clock;
  Clock::time_point deadline = Clock::time_point::max();
  for (int spins = 1; !ready(); ++spins) {
    relax();
    if (spins % 256) continue;
    if (spins == 256) deadline = Clock::now() + std::chrono::microseconds(spin_microseconds);
    if (yields) std::this_thread::yield();
    if (Clock::now() < deadline) continue;
    std::unique_lock lock(mutex);
    ++asleep;
    signal.wait(lock, ready);
    --asleep;
    return;
  }
}

void ThreadPool::Waiters::wake() {
  if (asleep == 0) return;
  std::lock_guard lock(mutex);
  signal.notify_all();
}

ThreadPool::ThreadPool(int threads) : crew_(std::make_unique<Crew>()), process_(system::process_id()) {
  require(threads >= 1 && threads <= 1024, "threads must be from 1 to 1024");
  shares_ = std::vector<Share>(threads);
  try {
    for (int thread = 1; thread < threads; ++thread)
      crew_->workers.emplace_back(&ThreadPool::work, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  notice_fork();
  stop();
}

void ThreadPool::stop() {
  stopping_ = true;
  ++job_;
  crew_->idle.wake();
  for (std::thread& worker : crew_->workers) worker.join();
}

void ThreadPool::notice_fork() {
  if (process_ == system::process_id()) return;
  process_ = system::process_id();
  static_cast<void>(crew_.release());  // its threads are gone and may have held its locks
  crew_ = std::make_unique<Crew>();
}

void ThreadPool::dispatch(int count, const void* task, Invoke invoke) {
  if (count == 1 || crew_->workers.empty()) {
    for (int index = 0; index < count; ++index) invoke(task, index, 0);
    return;
  }
  task_ = task, invoke_ = invoke;
  unfinished_.store(count, std::memory_order_relaxed);
  for (uint64_t thread = 0; thread < shares_.size(); ++thread) {
    uint64_t begin = count * thread / shares_.size(), end = count * (thread + 1) / shares_.size();
    shares_[thread].range.store(begin | end << 32, std::memory_order_release);
  }
  ++job_;
  crew_->idle.wake();
  drain(0);
  crew_->caller.wait(kCallerSpinMicroseconds, false, [&] { return unfinished_ == 0; });
}

// Takes a quarter of what is left: few atomic operations early, and a fine balance at the end.
std::pair<int, int> ThreadPool::claim(int share, bool from_front) {
  std::atomic<uint64_t>& range = shares_[share].range;
  for (uint64_t seen = range.load(std::memory_order_relaxed); uint32_t(seen) < seen >> 32;) {
    const int begin = int(uint32_t(seen)), end = int(seen >> 32), count = (end - begin + 3) / 4;
    if (range.compare_exchange_weak(seen, from_front ? seen + count : seen - (uint64_t(count) << 32))) {
      return from_front ? std::pair(begin, begin + count) : std::pair(end - count, end);
    }
  }
  return {0, 0};
}

// The job cannot change between a claim and the report of it, so task_ is read only after a claim.
void ThreadPool::drain(int thread) {
  int done = 0;
  for (int offset = 0; offset < threads();) {
    const auto [begin, end] = claim((thread + offset) % threads(), offset == 0);
    for (int index = begin; index < end; ++index) invoke_(task_, index, thread);
    done += end - begin;
    offset += begin == end;
  }
  if (done && unfinished_.fetch_sub(done) == done) crew_->caller.wake();
}

void ThreadPool::work(int thread) {
  system::mark_thread_urgent();
  for (uint32_t seen = 0;;) {
    crew_->idle.wait(kWorkerSpinMicroseconds, true, [&] { return job_ != seen; });
    seen = job_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace foredraft
