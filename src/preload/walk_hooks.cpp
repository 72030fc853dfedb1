// libc's nftw and ftw do not go through the hooks. A walk that starts among the fabric's files is
// made in the tree, and the program is told the paths that it would expect.
#include <ftw.h>

#include <bit>
#include <string_view>

#include "preload/next.hpp"
#include "preload/paths.hpp"

namespace softhca::preload {
namespace {

using Visitor = int (*)(const char*, const struct stat*, int, FTW*);

struct Walk {
  Visitor visitor;
  /// Its start, as the program and as libc know it.
  std::string_view shown, real;
};

[[gnu::tls_model("initial-exec")]] thread_local constinit const Walk* current_walk = nullptr;

std::string_view without_last_slashes(std::string_view path) {
  return path.substr(0, path.find_last_not_of('/') + 1);
}

int visit_as_shown(const char* path, const struct stat* status, int kind, FTW* at) {
  const Walk* walk = current_walk;
  PathBuffer shown;
  shown.append(walk->shown);
  shown.append(path + walk->real.size());
  FTW shown_at{.base = static_cast<int>(shown.view().rfind('/') + 1), .level = at->level};
  const int result = walk->visitor(shown.c_str(), status, kind, &shown_at);
  // The visitor may have made a walk of its own.
  current_walk = walk;
  return result;
}

}  // namespace
}  // namespace softhca::preload

using namespace softhca::preload;

SOFTHCA_HOOK int nftw(const char* path, Visitor visitor, int descriptors, int flags) {
  return with_real_path(path, [=](const char* real) {
    if (real == path) return SOFTHCA_NEXT(nftw)(path, visitor, descriptors, flags);
    const Walk walk{visitor, without_last_slashes(path), without_last_slashes(real)};
    current_walk = &walk;
    return SOFTHCA_NEXT(nftw)(real, visit_as_shown, descriptors, flags);
  });
}

SOFTHCA_HOOK int nftw64(const char* path, __nftw64_func_t visitor, int descriptors, int flags) {
  return nftw(path, reinterpret_cast<Visitor>(visitor), descriptors, flags);
}

/// Its visitor ignores the last argument, and in the tree the two walks are alike.
SOFTHCA_HOOK int ftw(const char* path, __ftw_func_t visitor, int descriptors) {
  return with_real_path(path, [=](const char* real) {
    if (real == path) return SOFTHCA_NEXT(ftw)(path, visitor, descriptors);
    return nftw(path, std::bit_cast<Visitor>(visitor), descriptors, 0);
  });
}

SOFTHCA_HOOK int ftw64(const char* path, __ftw64_func_t visitor, int descriptors) {
  return ftw(path, reinterpret_cast<__ftw_func_t>(visitor), descriptors);
}
