// Hooks for stat and its kin. They show the fabric's device files as character devices.
#include <fcntl.h>
#include <sys/stat.h>

#include <optional>

#include "abi/control/device_nodes.hpp"
#include "preload/devices/device_files.hpp"
#include "preload/environment.hpp"
#include "preload/next.hpp"
#include "preload/paths.hpp"

namespace softhca::preload {
namespace {

constexpr mode_t device_mode = S_IFCHR | 0666;

template <class Status>
void show_as_device(Status& status, dev_t number) {
  status.st_mode = device_mode;
  status.st_rdev = number;
  status.st_nlink = 1;
  status.st_size = 0;
  status.st_blocks = 0;
}

void show_as_device(struct statx& status, dev_t number) {
  status.stx_mode = device_mode;
  status.stx_rdev_major = major(number);
  status.stx_rdev_minor = minor(number);
  status.stx_nlink = 1;
  status.stx_size = 0;
  status.stx_blocks = 0;
}

mode_t mode_in(const auto& status) { return status.st_mode; }
mode_t mode_in(const struct statx& status) { return status.stx_mode; }

template <class Status>
int of_descriptor(int fd, Status* status, int result) {
  if (result != 0) return result;
  // This is how ibv_import_device begins.
  if (mode_in(*status) == (S_IFREG | control::uverbs_file_mode) && fabric_directory() != nullptr) {
    descriptors::recognise(fd);
  }
  if (descriptors::mark_of(fd) != descriptors::Mark::file) return result;
  const int saved = errno;
  if (const auto number = device_number_of(fd)) show_as_device(*status, *number);
  errno = saved;
  return 0;
}

template <class Status, class Query>
int of_path(int directory, const char* path, Status* status, Query query) {
  if (directory >= 0 && (path == nullptr || path[0] == '\0')) {
    return of_descriptor(directory, status, query(path));
  }
  return at_path(directory, path, may_lead_to_fabric(path), query, [=](const Place& place) {
    const int result = query(place.path());
    const auto number = control::device_number_of_node(place.device_node());
    if (result == 0 && number) show_as_device(*status, *number);
    return result;
  });
}

}  // namespace
}  // namespace softhca::preload

using namespace softhca::preload;

/// Programs built for glibc before 2.33 call the `x` forms. On 64-bit machines their version
/// argument makes no difference.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define SOFTHCA_STAT_HOOKS(stat, lstat, fstat, fstatat, xstat, lxstat, fxstat, fxstatat)           \
  SOFTHCA_HOOK int stat(const char* path, struct stat* status) noexcept {                          \
    return of_path(AT_FDCWD, path, status,                                                         \
                   [=](const char* real) { return SOFTHCA_NEXT(stat)(real, status); });            \
  }                                                                                                \
  SOFTHCA_HOOK int lstat(const char* path, struct stat* status) noexcept {                         \
    return of_path(AT_FDCWD, path, status,                                                         \
                   [=](const char* real) { return SOFTHCA_NEXT(lstat)(real, status); });           \
  }                                                                                                \
  SOFTHCA_HOOK int fstat(int fd, struct stat* status) noexcept {                                   \
    return of_descriptor(fd, status, SOFTHCA_NEXT(fstat)(fd, status));                             \
  }                                                                                                \
  SOFTHCA_HOOK int fstatat(int directory, const char* path, struct stat* status,                   \
                           int flags) noexcept {                                                   \
    return of_path(directory, path, status, [=](const char* real) {                                \
      return SOFTHCA_NEXT(fstatat)(directory, real, status, flags);                                \
    });                                                                                            \
  }                                                                                                \
  SOFTHCA_HOOK int xstat(int /*version*/, const char* path, struct stat* status) {                 \
    return stat(path, status);                                                                     \
  }                                                                                                \
  SOFTHCA_HOOK int lxstat(int /*version*/, const char* path, struct stat* status) {                \
    return lstat(path, status);                                                                    \
  }                                                                                                \
  SOFTHCA_HOOK int fxstat(int /*version*/, int fd, struct stat* status) {                          \
    return fstat(fd, status);                                                                      \
  }                                                                                                \
  SOFTHCA_HOOK int fxstatat(int /*version*/, int directory, const char* path, struct stat* status, \
                            int flags) {                                                           \
    return fstatat(directory, path, status, flags);                                                \
  }
// NOLINTEND(bugprone-macro-parentheses)

static_assert(sizeof(void*) == 8);
SOFTHCA_STAT_HOOKS(stat, lstat, fstat, fstatat, __xstat, __lxstat, __fxstat, __fxstatat)
SOFTHCA_STAT_HOOKS(stat64, lstat64, fstat64, fstatat64, __xstat64, __lxstat64, __fxstat64,
                   __fxstatat64)

SOFTHCA_HOOK int statx(int directory, const char* path, int flags, unsigned mask,
                       struct statx* status) noexcept {
  return of_path(directory, path, status, [=](const char* real) {
    return SOFTHCA_NEXT(statx)(directory, real, flags, mask, status);
  });
}
