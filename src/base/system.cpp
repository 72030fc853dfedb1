#include "base/system.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/bytes.hpp"
#include "base/result.hpp"

namespace softhca {

Mapping::~Mapping() {
  if (data_ != nullptr) ::syscall(SYS_munmap, data_, size_);
}

Result<Mapping> Mapping::lazily(int flags, int fd, std::uint64_t offset, std::size_t size) {
  // Under mlockall(MCL_FUTURE) an accessible mapping would be filled at once.
  const long address = ::syscall(SYS_mmap, 0L, size, PROT_NONE, flags | MAP_NORESERVE, fd, offset);
  if (address == -1) return refuse_with_errno();
  Mapping mapping(pointer_to(address), size);
  ::syscall(SYS_munlock, address, size);
  if (::syscall(SYS_mprotect, address, size, PROT_READ | PROT_WRITE) != 0) {
    return refuse_with_errno();
  }
  return mapping;
}

Result<Mapping> Mapping::of_file(int fd, std::uint64_t offset, std::size_t size) {
  auto mapping = lazily(MAP_SHARED, fd, offset, size);
  if (mapping) ::syscall(SYS_madvise, mapping->data(), size, MADV_DONTDUMP);
  return mapping;
}

Result<Mapping> Mapping::anonymous(std::size_t size) {
  return lazily(MAP_PRIVATE | MAP_ANONYMOUS, -1, 0, size);
}

Result<UniqueFd> make_shared_file(const char* name, std::uint64_t size) {
  // Trying would raise SIGXFSZ.
  rlimit allowed{};
  if (::getrlimit(RLIMIT_FSIZE, &allowed) == 0 && allowed.rlim_cur < size) {
    return refuse(reasons::SystemError{EFBIG});
  }
  UniqueFd file(::syscall(SYS_memfd_create, name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ::syscall(SYS_ftruncate, file.get(), size) != 0 ||
      ::syscall(SYS_fcntl, file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    return refuse_with_errno();
  }
  return file;
}

void punch_hole(int fd, std::uint64_t offset, std::uint64_t size) {
  ::syscall(SYS_fallocate, fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
}

UniqueFd open_file(const char* path, int flags) {
  return UniqueFd(::syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, 0));
}

UniqueFd duplicate(int fd) { return UniqueFd(::syscall(SYS_fcntl, fd, F_DUPFD_CLOEXEC, 0)); }

std::size_t page_size() { return static_cast<std::size_t>(::getpagesize()); }

Instant monotonic_now() { return std::chrono::steady_clock::now(); }

}  // namespace softhca
