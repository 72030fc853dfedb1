#include "base/system.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <array>
#include <atomic>

#include "base/bytes.hpp"
#include "base/placement.hpp"
#include "base/result.hpp"

namespace softhca {

namespace {

struct LargeMapping {
  std::atomic<std::uint64_t> begin, end;
};

/// Without a lock, so that it is whole in the child of a fork. Those beyond it are not listed.
SOFTHCA_BULKY constinit std::array<LargeMapping, 16384> large_mappings{};
constexpr std::size_t large_size = 1 << 20;

/// Puts `to` in the place of the first that begins at `from`.
LargeMapping* exchange_large_mapping(std::uint64_t from, std::uint64_t to) {
  for (LargeMapping& mapping : large_mappings) {
    std::uint64_t begin = from;
    if (mapping.begin.load() != from) continue;
    if (to == 0) mapping.end.store(0);
    if (mapping.begin.compare_exchange_strong(begin, to)) return &mapping;
  }
  return nullptr;
}

}  // namespace

Mapping::Mapping(std::byte* data, std::size_t size) : data_(data), size_(size) {
  if (size < large_size) return;
  if (auto* listed = exchange_large_mapping(0, address_of(data)))
    listed->end = listed->begin + size;
}

Mapping::~Mapping() {
  if (data_ != nullptr) ::syscall(SYS_munmap, release(), size_);
}

std::byte* Mapping::release() {
  if (size_ >= large_size) exchange_large_mapping(address_of(data_), 0);
  return std::exchange(data_, nullptr);
}

void Mapping::for_each_large(const std::function<void(std::uint64_t, std::uint64_t)>& visit) {
  for (const LargeMapping& mapping : large_mappings) {
    if (const std::uint64_t end = mapping.end.load()) visit(mapping.begin.load(), end);
  }
}

Result<Mapping> Mapping::lazily(int protection, int flags, int fd, std::uint64_t offset,
                                std::size_t size) {
  // Under mlockall(MCL_FUTURE) an accessible mapping would be filled at once.
  const auto map = [&](std::size_t length) {
    const long address =
        ::syscall(SYS_mmap, 0L, length, PROT_NONE, flags | MAP_NORESERVE, fd, offset);
    if (address != -1) ::syscall(SYS_munlock, address, length);
    return address;
  };
  long address = map(size);
  if (address == -1 && errno == EAGAIN) {
    // It would pass the limit of locked memory, which does not apply once it is unlocked.
    const long page = map(page_size());
    address = ::syscall(SYS_mremap, page, page_size(), size, MREMAP_MAYMOVE);
    if (address == -1) ::syscall(SYS_munmap, page, page_size());
  }
  if (address == -1) return refuse_with_errno();
  Mapping mapping(pointer_to(address), size);
  if (::syscall(SYS_mprotect, address, size, protection) != 0) return refuse_with_errno();
  return mapping;
}

Result<Mapping> Mapping::of_file(int fd, std::uint64_t offset, std::size_t size, bool writable) {
  auto mapping = lazily(PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, offset, size);
  if (mapping) ::syscall(SYS_madvise, mapping->data(), size, MADV_DONTDUMP);
  return mapping;
}

Result<Mapping> Mapping::anonymous(std::size_t size) {
  return lazily(PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0, size);
}

Result<Mapping> Mapping::at_own_offset(int fd, std::size_t size) {
  SOFTHCA_LET(mapping, anonymous(page_ceil(size)));
  const std::uint64_t address = address_of(mapping.data());
  // Whatever was mapped here before may have left pages behind.
  punch_hole(fd, address, mapping.size());
  if (::syscall(SYS_mmap, address, mapping.size(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                fd, address) == -1) {
    return refuse_with_errno();
  }
  return std::move(mapping);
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
