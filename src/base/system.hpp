// System calls that bypass libc's entry points, which the preload library and others hook, and
// which are cancellation points.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <functional>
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
      : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping();

  /// Pages of a sparse file, which neither `mlockall` nor a core dump fills.
  static Result<Mapping> of_file(int fd, std::uint64_t offset, std::size_t size,
                                 bool writable = true);
  /// Private zero pages that cost nothing until they are touched.
  static Result<Mapping> anonymous(std::size_t size);
  /// Zeroed pages of a file, at the offset that equals their address.
  static Result<Mapping> at_own_offset(int fd, std::size_t size);

  /// Visits the large ones of this process, which `mlockall` has to leave out.
  static void for_each_large(
      const std::function<void(std::uint64_t begin, std::uint64_t end)>& visit);

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  /// Leaves the pages mapped.
  std::byte* release();

 private:
  Mapping(std::byte* data, std::size_t size);
  static Result<Mapping> lazily(int protection, int flags, int fd, std::uint64_t offset,
                                std::size_t size);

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
