// The scratch file in which a server's tables keep their cold rows, as blocks that never change.
//
// It bypasses the page cache where the file system allows that. Only one thread may use it.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace fleetps {

// The file could not be read, or gave back other bytes than it was given.
class DiskError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
  DiskError(const std::string& file, const std::string& cause);

  static DiskError unreadable(const std::string& file, int64_t offset, int error);
};

// Reads until it has all of the bytes. Returns 0 or an errno, which is ENODATA at the file's end.
int read_fully(int descriptor, char* out, int64_t bytes, int64_t offset);

class SpillFile {
 public:
  static constexpr int64_t kNowhere = -1;

  // It takes a copy of the descriptor, which is that of an empty file. Errors give `name`.
  SpillFile(int descriptor, std::string name, int64_t max_bytes, bool tries_direct);
  SpillFile(const SpillFile&) = delete;
  ~SpillFile();

  int descriptor() const { return descriptor_; }
  const std::string& name() const { return name_; }
  int64_t max_bytes() const { return max_bytes_; }

  // A read starts and ends at a multiple of this. It is 1 if reads go through the page cache.
  int64_t alignment() const { return alignment_; }

  // What the file takes of the disk.
  int64_t held_bytes() const { return held_; }

  // How many bytes of live rows it may have. The rest is room for rows that have been replaced.
  int64_t capacity() const;

  // Asks the file system how much room it has left, unless it was asked a moment ago.
  void measure_disk();

  // Returns where it has put the block, or kNowhere. `write_error` then gives the errno. A block
  // is whole pages, as `Buffer::aligned` gives them.
  int64_t write(const char* block, int64_t bytes);
  int write_error() const { return write_error_; }

  // Whether its last write failed even in room that it had already. Then freeing more cannot help.
  bool refuses_overwrites() const { return refuses_overwrites_; }

  void read(int64_t offset, int64_t bytes, char* block) const;  // Throws DiskError.
  void free(int64_t offset, int64_t bytes);

  // Gives a few free blocks back to the file system, if there are many.
  void punch_holes();

 private:
  struct Unused {
    std::vector<int64_t> held, holes;  // Their offsets.
  };

  void choose_alignment();
  bool punch_hole(int64_t bytes, Unused& unused);

  int descriptor_;
  std::string name_;
  int64_t max_bytes_, alignment_ = 1;
  int64_t size_ = 0, held_ = 0, used_ = 0;
  int64_t disk_bytes_ = 0;  // What the file has, and what is free beside it.
  double measured_at_s_ = -1;
  int write_error_ = 0;
  bool can_punch_ = true, refuses_overwrites_ = false;
  std::map<int64_t, Unused> unused_;  // By the size of the blocks.
};

}  // namespace fleetps
