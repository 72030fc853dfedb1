// `sriov_numvfs`, open for writing. It is a socket to the daemon, and these wait for its answer.
#pragma once

#include <sys/types.h>

#include <cstddef>

namespace softhca::preload {

/// As `open`. `path` is the real one.
int open_function_count(const char* path, int flags);
/// Keeps errno. It costs a system call only in a process that has had one.
bool is_function_count(int fd);
/// As `write`.
ssize_t write_function_count(int fd, const void* bytes, std::size_t size);

}  // namespace softhca::preload
