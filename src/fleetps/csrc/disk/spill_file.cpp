#include "disk/spill_file.h"

#include <fcntl.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <system_error>

#include "disk/buffer.h"

namespace fleetps {
namespace {

constexpr int64_t kPageBytes = Buffer::kPageBytes;
constexpr double kMeasureEveryS = 0.05;
constexpr int kHolesAtOnce = 16;
constexpr int64_t kUnusedBlocks = 16;

int write_fully(int descriptor, const char* data, int64_t bytes, int64_t offset) {
  for (int64_t done = 0; done < bytes;) {
    const int64_t n = pwrite(descriptor, data + done, bytes - done, offset + done);
    if (n < 0 && errno == EINTR) continue;
    if (n <= 0) return n < 0 ? errno : ENOSPC;
    done += n;
  }
  return 0;
}

}  // namespace

DiskError::DiskError(const std::string& file, const std::string& cause)
    : std::runtime_error("the spill file " + file + " " + cause) {}

DiskError DiskError::unreadable(const std::string& file, int64_t offset, int error) {
  const std::string cause = error == ENODATA ? "it has been cut short" : std::strerror(error);
  return {file, "cannot be read at byte " + std::to_string(offset) + ": " + cause};
}

int read_fully(int descriptor, char* out, int64_t bytes, int64_t offset) {
  for (int64_t done = 0; done < bytes;) {
    const int64_t n = pread(descriptor, out + done, bytes - done, offset + done);
    if (n < 0 && errno == EINTR) continue;
    if (n <= 0) return n < 0 ? errno : ENODATA;
    done += n;
  }
  return 0;
}

SpillFile::SpillFile(int descriptor, std::string name, int64_t max_bytes, bool tries_direct)
    : descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)), name_(std::move(name)),
      max_bytes_(max_bytes) {
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), name_);
  if (tries_direct) choose_alignment();
  if (alignment_ == 1) posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);
  measure_disk();
}

SpillFile::~SpillFile() { close(descriptor_); }

// Only a try shows whether direct reads work, and how small they may be.
void SpillFile::choose_alignment() {
  const int flags = fcntl(descriptor_, F_GETFL);
  if (fcntl(descriptor_, F_SETFL, flags | O_DIRECT) < 0) return;
  alignas(kPageBytes) char page[kPageBytes] = {};
  if (write_fully(descriptor_, page, kPageBytes, 0) == 0) {
    for (const int64_t bytes : {kPageBytes, int64_t{512}}) {
      if (read_fully(descriptor_, page, bytes, kPageBytes - bytes) == 0) alignment_ = bytes;
    }
  }
  if (ftruncate(descriptor_, 0) < 0 || alignment_ == 1) {
    alignment_ = 1;
    fcntl(descriptor_, F_SETFL, flags);
  }
}

int64_t SpillFile::capacity() const { return std::min(max_bytes_ / 5 * 4, disk_bytes_ / 10 * 9); }

void SpillFile::measure_disk() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  const double now_s = std::chrono::duration<double>(now).count();
  if (measured_at_s_ >= 0 && now_s < measured_at_s_ + kMeasureEveryS) return;
  measured_at_s_ = now_s;
  struct statvfs disk;
  const bool is_known = fstatvfs(descriptor_, &disk) == 0 && disk.f_blocks > 0;
  disk_bytes_ = is_known ? held_ + disk.f_bavail * disk.f_frsize : INT64_MAX;
}

int64_t SpillFile::write(const char* block, int64_t bytes) {
  Unused& unused = unused_[bytes];
  const bool is_held = !unused.held.empty();
  std::vector<int64_t>& offsets = is_held ? unused.held : unused.holes;
  const int64_t offset = offsets.empty() ? size_ : offsets.back();
  for (auto& [size, others] : unused_) {  // Blocks of other sizes give their room up.
    while (!is_held && held_ + bytes > max_bytes_ && punch_hole(size, others)) continue;
  }
  const bool is_over = !is_held && held_ + bytes > max_bytes_;
  write_error_ = is_over ? EFBIG : write_fully(descriptor_, block, bytes, offset);
  refuses_overwrites_ = is_held && write_error_;
  if (write_error_) return kNowhere;
  offsets.empty() ? void(size_ += bytes) : offsets.pop_back();
  held_ += is_held ? 0 : bytes;
  used_ += bytes;
  return offset;
}

void SpillFile::read(int64_t offset, int64_t bytes, char* block) const {
  if (const int error = read_fully(descriptor_, block, bytes, offset)) {
    throw DiskError::unreadable(name_, offset, error);
  }
}

void SpillFile::free(int64_t offset, int64_t bytes) {
  unused_[bytes].held.push_back(offset);
  used_ -= bytes;
}

bool SpillFile::punch_hole(int64_t bytes, Unused& unused) {
  if (!can_punch_ || unused.held.empty()) return false;
  const int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
  if (fallocate(descriptor_, mode, unused.held.back(), bytes) < 0) {
    can_punch_ = errno != EOPNOTSUPP;
    return false;
  }
  unused.holes.push_back(unused.held.back());
  unused.held.pop_back();
  held_ -= bytes;
  return true;
}

void SpillFile::punch_holes() {
  if (write_error_) return;  // On a full disk, nobody else may get the room that is left.
  if (used_ == 0 && size_ > 0 && ftruncate(descriptor_, 0) == 0) {
    unused_.clear();
    size_ = held_ = 0;
  }
  for (auto& [bytes, unused] : unused_) {
    for (int i = 0; i < kHolesAtOnce; ++i) {
      const bool has_many = held_ - used_ > std::max(used_ / 32, kUnusedBlocks * bytes);
      if (!has_many || !punch_hole(bytes, unused)) break;
    }
  }
}

}  // namespace fleetps
