#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace foredraft {

// Admits threads in the order that they came. A plain mutex lets a thread that unlocks and locks again at
// once, as one that is loading a model does, keep out the others.
class FairMutex {
 public:
  void lock() {
    std::unique_lock guard(mutex_);
    const uint64_t ticket = issued_++;
    turn_.wait(guard, [&] { return serving_ == ticket; });
  }

  void unlock() {
    std::lock_guard guard(mutex_);
    ++serving_;
    turn_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable turn_;
  uint64_t issued_ = 0, serving_ = 0;
};

}  // namespace foredraft
