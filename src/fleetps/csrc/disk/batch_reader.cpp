#include "disk/batch_reader.h"

#include <fcntl.h>
#include <linux/aio_abi.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

#include "disk/buffer.h"

namespace fleetps {

class BatchReader::Worker {
 public:
  Worker(const SpillFile& file, bool tries_aio)
      : owner(getpid()), descriptor_(fcntl(file.descriptor(), F_DUPFD_CLOEXEC, 0)),
        alignment_(file.alignment()) {
    if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), file.name());
    if (tries_aio && alignment_ > 1 && syscall(SYS_io_setup, kDepth, &context_) < 0) context_ = 0;
  }

  ~Worker() {
    if (context_) syscall(SYS_io_destroy, context_);
    close(descriptor_);
  }

  bool uses_aio() const { return context_ != 0; }

  std::future<void> add(std::shared_ptr<Batch> batch) {
    const std::lock_guard lock(mutex_);
    queue_.emplace_back(std::move(batch), std::promise<void>());
    has_news_.notify_one();
    return queue_.back().second.get_future();
  }

  void stop() {
    const std::lock_guard lock(mutex_);
    is_stopped_ = true;
    has_news_.notify_one();
  }

  void run() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    while (true) {
      std::unique_lock lock(mutex_);
      has_news_.wait(lock, [this] { return is_stopped_ || !queue_.empty(); });
      if (is_stopped_) return;
      auto [batch, done] = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      try {
        read(*batch);
        done.set_value();
      } catch (const std::bad_alloc&) {
        done.set_exception(std::current_exception());
      }
    }
  }

  const pid_t owner;

 private:
  static constexpr int kDepth = 256;
  static constexpr int64_t kBufferBytes = 1 << 20;

  int64_t start_of(const Read& read) const { return read.offset / alignment_ * alignment_; }
  int64_t length_of(const Read& read) const {
    return (read.offset + read.bytes - start_of(read) + alignment_ - 1) / alignment_ * alignment_;
  }

  void read(Batch& batch) {
    int64_t longest = 0;
    for (const Read& read : batch.reads) longest = std::max(longest, length_of(read));
    const int64_t stride = Buffer::in_whole_pages(longest);
    const int depth = context_ ? std::clamp<int64_t>(kBufferBytes / stride, 4, kDepth) : 1;
    if (buffer_.size() < depth * stride) buffer_ = Buffer::aligned(depth * stride);
    context_ ? read_at_once(batch, depth, stride) : read_in_turn(batch);
  }

  void copy_out(Batch& batch, const Read& read, const char* source) const {
    std::memcpy(&batch.data[read.at], source + (read.offset - start_of(read)), read.bytes);
  }

  void read_one(Batch& batch, Read& read, char* buffer) const {
    read.error = read_fully(descriptor_, buffer, length_of(read), start_of(read));
    if (!read.error) copy_out(batch, read, buffer);
  }

  void read_in_turn(Batch& batch) {
    const size_t n = batch.reads.size();
    for (size_t i = 0, advised = 0; i < n; ++i) {
      for (; alignment_ == 1 && advised < std::min(i + kDepth, n); ++advised) {
        const Read& later = batch.reads[advised];
        posix_fadvise(descriptor_, later.offset, later.bytes, POSIX_FADV_WILLNEED);
      }
      read_one(batch, batch.reads[i], buffer_.data());
    }
  }

  // It refills the queue when half has ended, so that the disk never waits. A read that the kernel
  // refuses, fails or cuts short is made again in the plain way, which gives the true error.
  void read_at_once(Batch& batch, int depth, int64_t stride) {
    iocb requests[kDepth];
    iocb* idle[kDepth];
    io_event events[kDepth];
    int idle_count = depth;
    for (int i = 0; i < depth; ++i) idle[i] = &requests[i];
    const auto buffer_of = [&](iocb* request) {
      return buffer_.data() + (request - requests) * stride;
    };
    for (size_t next = 0; next < batch.reads.size() || idle_count < depth;) {
      const int wanted = std::min<size_t>({size_t(idle_count), batch.reads.size() - next, 128});
      iocb** chosen = idle + idle_count - wanted;
      for (int i = 0; i < wanted; ++i) {
        const Read& read = batch.reads[next + i];
        iocb& request = *chosen[i] = {};
        request.aio_data = next + i, request.aio_fildes = descriptor_;
        request.aio_lio_opcode = IOCB_CMD_PREAD;
        request.aio_buf = reinterpret_cast<uintptr_t>(buffer_of(&request));
        request.aio_nbytes = length_of(read), request.aio_offset = start_of(read);
      }
      if (wanted > 0) {
        const int sent = std::max<long>(0, syscall(SYS_io_submit, context_, wanted, chosen));
        if (sent == 0) read_one(batch, batch.reads[next++], buffer_of(chosen[0]));
        std::rotate(chosen, chosen + sent, chosen + wanted);
        next += sent, idle_count -= sent;
      }
      const int busy = depth - idle_count;
      const bool has_more = next < batch.reads.size();
      if (busy == 0 || (has_more && idle_count >= depth / 2)) continue;
      const int least = has_more ? depth / 2 - idle_count : busy;
      const long ended = syscall(SYS_io_getevents, context_, least, busy, events, nullptr);
      for (long i = 0; i < ended; ++i) {
        iocb* request = idle[idle_count++] = reinterpret_cast<iocb*>(events[i].obj);
        Read& read = batch.reads[events[i].data];
        const bool is_whole = events[i].res == length_of(read);
        is_whole ? copy_out(batch, read, buffer_of(request))
                 : read_one(batch, read, buffer_of(request));
      }
    }
  }

  const int descriptor_;
  const int64_t alignment_;
  aio_context_t context_ = 0;
  Buffer buffer_;
  std::mutex mutex_;
  std::condition_variable has_news_;
  std::deque<std::pair<std::shared_ptr<Batch>, std::promise<void>>> queue_;
  bool is_stopped_ = false;
};

BatchReader::BatchReader(const SpillFile& file, bool tries_aio)
    : worker_(std::make_shared<Worker>(file, tries_aio)) {
  std::thread([worker = worker_] { worker->run(); }).detach();
}

// A forked child lacks the thread, which may have held the lock.
BatchReader::~BatchReader() {
  if (worker_->owner == getpid()) worker_->stop();
}

std::future<void> BatchReader::start(std::shared_ptr<Batch> batch) {
  return worker_->add(std::move(batch));
}

bool BatchReader::uses_aio() const { return worker_->uses_aio(); }

}  // namespace fleetps
