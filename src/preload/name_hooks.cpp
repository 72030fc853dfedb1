// Hooks for the other calls that take a path, or give one back.
#include <fcntl.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "preload/next.hpp"
#include "preload/paths.hpp"

namespace softhca::preload {
namespace {

char* as_shown(char* path) {
  if (path != nullptr) path[hide_tree(path, std::strlen(path))] = '\0';
  return path;
}

ssize_t as_shown(char* target, ssize_t length) {
  return length > 0 ? static_cast<ssize_t>(hide_tree(target, length)) : length;
}

}  // namespace
}  // namespace softhca::preload

using namespace softhca::preload;

/// The next definition of `function`, called with `path` redirected and then the other arguments.
#define SOFTHCA_REDIRECT(function, path, ...)                       \
  with_real_path(path, [&](const char* real) {                      \
    return SOFTHCA_NEXT(function)(real __VA_OPT__(, ) __VA_ARGS__); \
  })

#define SOFTHCA_REDIRECT_AT(function, directory, path, ...)      \
  with_real_path(directory, path, [&](const char* real) {        \
    return SOFTHCA_NEXT(function)(directory, real, __VA_ARGS__); \
  })

SOFTHCA_HOOK int access(const char* path, int mode) noexcept {
  return SOFTHCA_REDIRECT(access, path, mode);
}

SOFTHCA_HOOK int eaccess(const char* path, int mode) noexcept {
  return SOFTHCA_REDIRECT(eaccess, path, mode);
}

SOFTHCA_HOOK int euidaccess(const char* path, int mode) noexcept {
  return SOFTHCA_REDIRECT(euidaccess, path, mode);
}

SOFTHCA_HOOK int faccessat(int directory, const char* path, int mode, int flags) noexcept {
  return SOFTHCA_REDIRECT_AT(faccessat, directory, path, mode, flags);
}

SOFTHCA_HOOK int chdir(const char* path) noexcept { return SOFTHCA_REDIRECT(chdir, path); }

SOFTHCA_HOOK char* getcwd(char* buffer, size_t size) noexcept {
  return as_shown(SOFTHCA_NEXT(getcwd)(buffer, size));
}

SOFTHCA_HOOK char* __getcwd_chk(char* buffer, size_t size, size_t capacity) {
  return as_shown(SOFTHCA_NEXT(__getcwd_chk)(buffer, size, capacity));
}

SOFTHCA_HOOK char* canonicalize_file_name(const char* path) noexcept {
  return as_shown(SOFTHCA_REDIRECT(canonicalize_file_name, path));
}

SOFTHCA_HOOK char* realpath(const char* path, char* resolved) noexcept {
  // Before glibc 2.36, dlsym finds the old realpath, which refuses to allocate.
  if (resolved == nullptr) return canonicalize_file_name(path);
  return as_shown(SOFTHCA_REDIRECT(realpath, path, resolved));
}

SOFTHCA_HOOK char* __realpath_chk(const char* path, char* resolved, size_t capacity) {
  return as_shown(SOFTHCA_REDIRECT(__realpath_chk, path, resolved, capacity));
}

SOFTHCA_HOOK ssize_t readlink(const char* path, char* target, size_t size) noexcept {
  return as_shown(target, SOFTHCA_REDIRECT(readlink, path, target, size));
}

SOFTHCA_HOOK ssize_t __readlink_chk(const char* path, char* target, size_t size, size_t capacity) {
  return as_shown(target, SOFTHCA_REDIRECT(__readlink_chk, path, target, size, capacity));
}

SOFTHCA_HOOK ssize_t readlinkat(int directory, const char* path, char* target,
                                size_t size) noexcept {
  return as_shown(target, SOFTHCA_REDIRECT_AT(readlinkat, directory, path, target, size));
}

SOFTHCA_HOOK ssize_t __readlinkat_chk(int directory, const char* path, char* target, size_t size,
                                      size_t capacity) {
  return as_shown(target,
                  SOFTHCA_REDIRECT_AT(__readlinkat_chk, directory, path, target, size, capacity));
}

SOFTHCA_HOOK ssize_t getxattr(const char* path, const char* name, void* value,
                              size_t size) noexcept {
  return SOFTHCA_REDIRECT(getxattr, path, name, value, size);
}

SOFTHCA_HOOK ssize_t lgetxattr(const char* path, const char* name, void* value,
                               size_t size) noexcept {
  return SOFTHCA_REDIRECT(lgetxattr, path, name, value, size);
}

SOFTHCA_HOOK ssize_t listxattr(const char* path, char* names, size_t size) noexcept {
  return SOFTHCA_REDIRECT(listxattr, path, names, size);
}

SOFTHCA_HOOK ssize_t llistxattr(const char* path, char* names, size_t size) noexcept {
  return SOFTHCA_REDIRECT(llistxattr, path, names, size);
}

SOFTHCA_HOOK int statfs(const char* path, struct statfs* status) noexcept {
  return SOFTHCA_REDIRECT(statfs, path, status);
}

SOFTHCA_HOOK int statfs64(const char* path, struct statfs64* status) noexcept {
  return SOFTHCA_REDIRECT(statfs64, path, status);
}

SOFTHCA_HOOK int statvfs(const char* path, struct statvfs* status) noexcept {
  return SOFTHCA_REDIRECT(statvfs, path, status);
}

SOFTHCA_HOOK int statvfs64(const char* path, struct statvfs64* status) noexcept {
  return SOFTHCA_REDIRECT(statvfs64, path, status);
}
