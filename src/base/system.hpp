// System calls that bypass libc's entry points, which the preload library and others hook, and
// which are cancellation points.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <utility>

#include "softhca/reason.hpp"

namespace softhca {

/// Owns a file descriptor.
class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(long fd) : fd_(static_cast<int>(fd)) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(other.release()) {}
  UniqueFd& operator=(UniqueFd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~UniqueFd() {
    if (fd_ >= 0) ::syscall(SYS_close, fd_);
  }

  [[nodiscard]] int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

/// Owns a mapping.
class Mapping {
 public:
  Mapping() = default;
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(other.size_) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping();

  /// Writable pages of a sparse file, which neither `mlockall` nor a core dump fills.
  static Result<Mapping> of_file(int fd, std::uint64_t offset, std::size_t size);
  /// Private zero pages that cost nothing until they are touched.
  static Result<Mapping> anonymous(std::size_t size);

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  std::byte* release() { return std::exchange(data_, nullptr); }

 private:
  Mapping(std::byte* data, std::size_t size) : data_(data), size_(size) {}
  static Result<Mapping> lazily(int flags, int fd, std::uint64_t offset, std::size_t size);

  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

/// A sparse memfd whose size is sealed, so that no mapping of it can raise SIGBUS.
Result<UniqueFd> make_shared_file(const char* name, std::uint64_t size);
/// Gives a range's pages back; it reads as zero afterwards.
void punch_hole(int fd, std::uint64_t offset, std::uint64_t size);
UniqueFd open_file(const char* path, int flags);
UniqueFd duplicate(int fd);

std::size_t page_size();
inline std::uint64_t page_floor(std::uint64_t address) { return address & ~(page_size() - 1); }
inline std::uint64_t page_ceil(std::uint64_t address) {
  return page_floor(address + page_size() - 1);
}

/// The real clock.
Instant monotonic_now();

}  // namespace softhca
