// System calls on paths that programs make through `syscall`, as libuv does for `statx`.
#pragma once

namespace softhca::preload {

/// For SYS_openat, SYS_openat2 and SYS_statx.
long path_syscall(long number, int directory, const char* path, long c, long d, long e);

}  // namespace softhca::preload
