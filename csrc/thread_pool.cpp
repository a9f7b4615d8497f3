#include "thread_pool.h"

#include <chrono>

#include "require.h"
#include "system/system.h"

namespace foredraft {
namespace {

// The gaps within a pass are shorter than this, and so is the usual wait for the last task. A worker does
// not yield in them, since that would give a busy neighbour the rest of its turn each time.
constexpr int kShortWaitMicroseconds = 30;
// Workers outlast the Python between two passes. The caller waits only for tasks under way.
constexpr int kWorkerSpinMicroseconds = 500;
constexpr int kCallerSpinMicroseconds = 70;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns whether the condition came to hold in time.
template <class Ready>
bool spin_until(Ready ready, int microseconds, bool yields = false) {
  using Clock = std::chrono::steady_clock;
  Clock::time_point deadline;
  for (int spins = 1; !ready(); ++spins) {
    relax();
    if (spins % 256) continue;
    if (spins == 256) deadline = Clock::now() + std::chrono::microseconds(microseconds);
    if (yields) std::this_thread::yield();
    if (Clock::now() >= deadline) return false;
  }
  return true;
}

}  // namespace

template <class Ready>
void ThreadPool::Waiters::sleep_until(Ready ready) {
  std::unique_lock lock(mutex);
  ++asleep;
  signal.wait(lock, ready);
  --asleep;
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
  caller_core_.store(system::current_core(), std::memory_order_relaxed);
  unfinished_.store(count, std::memory_order_relaxed);
  for (uint64_t thread = 0; thread < shares_.size(); ++thread) {
    uint64_t begin = count * thread / shares_.size(), end = count * (thread + 1) / shares_.size();
    shares_[thread].range.store(begin | end << 32, std::memory_order_release);
  }
  ++job_;
  crew_->idle.wake();
  drain(0);
  await_workers();
}

// A worker that has lost its core would hold up the pass for a whole turn of the scheduler, some
// milliseconds.
void ThreadPool::await_workers() {
  auto finished = [&] { return unfinished_ == 0; };
  if (spin_until(finished, kShortWaitMicroseconds)) return;
  bool lent = false;
  for (int thread = 1; thread < threads() && !lent && !finished(); ++thread) {
    lent = shares_[thread].at_work && system::lend_core(crew_->workers[thread - 1]);
  }
  if (lent || !spin_until(finished, kCallerSpinMicroseconds)) crew_->caller.sleep_until(finished);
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
    auto has_job = [&] { return job_ != seen; };
    if (!spin_until(has_job, kShortWaitMicroseconds) && !spin_until(has_job, kWorkerSpinMicroseconds, true)) {
      crew_->idle.sleep_until(has_job);
    }
    seen = job_;
    if (stopping_) return;
    const int home = system::current_core();
    shares_[thread].at_work.store(true, std::memory_order_relaxed);
    drain(thread);
    shares_[thread].at_work.store(false, std::memory_order_relaxed);
    // Half of a busy core is worth more than a share of the caller's.
    const int core = system::current_core();
    if (core >= 0 && core == caller_core_.load(std::memory_order_relaxed))
      system::leave_core(home, threads());
  }
}

}  // namespace foredraft
