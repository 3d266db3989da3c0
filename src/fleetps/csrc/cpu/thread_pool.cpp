// A server does not use OpenMP, because it must run on a machine that has none.
#include <unistd.h>

#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "threads.h"

namespace fleetps {
namespace {

// The caller takes tasks too, and waits only for those that a helper has begun. So a helper that
// finds no free core delays nothing.
class Pool {
 public:
  ~Pool() {
    {
      const std::lock_guard lock(mutex_);
      is_closed_ = true;
    }
    has_tasks_.notify_all();
    for (std::thread& helper : helpers_) helper.join();
  }

  void add_helper() {
    helpers_.emplace_back([this] {
      std::unique_lock lock(mutex_);
      for (; !is_closed_; work(lock)) {
        has_tasks_.wait(lock, [this] { return is_closed_ || next_ < tasks_; });
      }
    });
  }

  void run(int64_t tasks, int64_t threads, const Threads::Task& task) {
    std::unique_lock lock(mutex_);
    task_ = &task, next_ = 0, tasks_ = unfinished_ = tasks;
    for (int64_t i = 1; i < std::min(tasks, threads); ++i) has_tasks_.notify_one();
    work(lock);
    is_finished_.wait(lock, [this] { return unfinished_ == 0; });
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  void work(std::unique_lock<std::mutex>& lock) {
    while (next_ < tasks_) {
      const int64_t number = next_++;
      std::exception_ptr error;
      lock.unlock();
      try {
        (*task_)(number);
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      if (error) error_ = error;
      if (--unfinished_ == 0) is_finished_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable has_tasks_, is_finished_;
  std::vector<std::thread> helpers_;
  const Threads::Task* task_ = nullptr;
  int64_t tasks_ = 0, next_ = 0, unfinished_ = 0;
  std::exception_ptr error_;
  bool is_closed_ = false;
};

}  // namespace

Threads start_threads(int64_t count) {
  // A forked child has none of the helpers, and would wait for them for ever.
  const std::shared_ptr<Pool> pool(new Pool, [owner = getpid()](Pool* ended) {
    if (getpid() == owner) delete ended;
  });
  for (int64_t i = 1; i < count; ++i) pool->add_helper();
  return {count, [pool](int64_t tasks, int64_t threads, const Threads::Task& task) {
            pool->run(tasks, threads, task);
          }};
}

}  // namespace fleetps
