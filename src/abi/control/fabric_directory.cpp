#include "abi/control/fabric_directory.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <random>
#include <thread>

#include "abi/control/socket.hpp"
#include "abi/control/tree_layout.hpp"
#include "base/directory.hpp"

namespace softhca::control {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr std::size_t max_name_length = 64;
/// Leaves room for the longest path in the sysfs tree.
constexpr std::size_t max_runtime_length = 3500;
/// The group's search bit is also the mask of the ACL that `--allow-user` sets.
constexpr mode_t closed_to_others = S_IRGRP | S_IWGRP | S_IRWXO;
constexpr const char* advice = "; set SOFTHCA_RUNTIME_DIR to a directory of your own";

std::string name_in_shared_directory() { return "softhca-" + std::to_string(::geteuid()); }

/// After `su`, and in containers, the variable often names somebody else's directory, or none.
Outcome<std::string> runtime_from_environment() {
  if (std::string chosen = variable("SOFTHCA_RUNTIME_DIR"); !chosen.empty()) return chosen;
  const std::string session = variable("XDG_RUNTIME_DIR");
  struct stat status {};
  if (session.starts_with('/') && ::stat(session.c_str(), &status) == 0 &&
      S_ISDIR(status.st_mode)) {
    if (status.st_uid == ::geteuid()) return session + "/softhca";
    // One that is open to everybody is a scratch directory, and nobody's session.
    if ((status.st_mode & S_IWOTH) == 0) {
      return complain("the runtime directory " + in_quotes(session) +
                      " is owned by another user (uid " + std::to_string(status.st_uid) + ")" +
                      advice);
    }
  }
  const std::string temporary = variable("TMPDIR");
  return (temporary.empty() ? "/tmp" : temporary) + "/" + name_in_shared_directory();
}

bool is_valid_name(std::string_view name) {
  const auto allowed = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' ||
           c == '-' || c == '.';
  };
  return !name.empty() && name.size() <= max_name_length && name[0] != '.' && name[0] != '-' &&
         std::all_of(name.begin(), name.end(), allowed);
}

/// False if there is nothing at `path`.
Outcome<bool> check_trusted(const char* role, const std::string& path, mode_t forbidden) {
  struct stat status {};
  if (::lstat(path.c_str(), &status) != 0) {
    if (errno == ENOENT) return false;
    return cannot("use the directory", path);
  }
  const auto distrust = [&](const std::string& flaw) {
    return complain(std::string("the ") + role + " " + in_quotes(path) + " " + flaw + advice);
  };
  if (S_ISLNK(status.st_mode)) return distrust("is a symbolic link");
  if (!S_ISDIR(status.st_mode)) return distrust("is not a directory");
  if (status.st_uid != ::geteuid()) {
    return distrust("is owned by another user (uid " + std::to_string(status.st_uid) + ")");
  }
  if ((status.st_mode & (S_IWGRP | S_IWOTH)) != 0) return distrust("is writable by other users");
  if ((status.st_mode & forbidden) != 0) return distrust("is open to other users");
  return true;
}

bool is_still_at(const UniqueFd& directory, const std::string& path) {
  struct stat held {};
  struct stat named {};
  return ::fstat(directory.get(), &held) == 0 && ::lstat(path.c_str(), &named) == 0 &&
         held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

/// Polls, because the holder may be stopped and flock has no time limit.
Outcome<> lock_directory(const UniqueFd& directory, const std::string& path, Instant deadline) {
  for (Duration pause = 100us; ::flock(directory.get(), LOCK_EX | LOCK_NB) != 0;
       pause = std::min<Duration>(pause * 2, 2ms)) {
    if (errno != EWOULDBLOCK) return cannot("lock", path);
    if (monotonic_now() >= deadline) {
      return complain("another process keeps " + in_quotes(path) + " locked; is it stopped?");
    }
    std::this_thread::sleep_for(pause);
  }
  return {};
}

/// The user may keep other things in the runtime directory, so only this may ever be removed.
bool is_fabric(const fs::path& directory) {
  std::error_code error;
  return fs::symlink_status(directory, error).type() == fs::file_type::directory &&
         fs::symlink_status(directory / "lease", error).type() == fs::file_type::regular &&
         fs::symlink_status(directory / "socket", error).type() == fs::file_type::socket;
}

/// A file system that discards each block as it frees it waits for the disk at every directory, and
/// each device has a dozen. So those of a large fabric wait side by side.
void remove_side_by_side(const std::vector<fs::path>& trees) {
  constexpr std::size_t most_threads = 16, trees_per_thread = 2;
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    std::error_code ignored;
    for (std::size_t index = 0; (index = next++) < trees.size();) {
      fs::remove_all(trees[index], ignored);
    }
  };
  std::vector<std::jthread> helpers;
  try {
    while (helpers.size() + 1 < std::min(most_threads, trees.size() / trees_per_thread)) {
      helpers.emplace_back(work);
    }
  } catch (const std::system_error&) {
    // With fewer threads it only takes longer.
  }
  work();
}

/// The two files that mark a fabric go last, so that an interrupted removal can be taken up again.
void remove_if_fabric(const fs::path& directory) {
  std::error_code ignored;
  if (is_fabric(directory)) {
    remove_side_by_side(
        entries_of(directory / tree_root.substr(1) / "sys/devices" / pci_host_bridge));
    std::vector<fs::path> others = entries_of(directory);
    std::erase(others, directory / "lease");
    std::erase(others, directory / "socket");
    // What is left are the tree and its views.
    std::erase_if(others, [&](const fs::path& entry) {
      return !fs::is_directory(fs::symlink_status(entry, ignored)) && fs::remove(entry, ignored);
    });
    remove_side_by_side(others);
  }
  const std::vector<fs::path> rest = entries_of(directory);
  const auto is_marker = [&](const fs::path& entry) {
    return entry.filename() == "socket"
               ? fs::is_socket(entry, ignored)
               : entry.filename() == "lease" && fs::is_empty(entry, ignored);
  };
  if (std::all_of(rest.begin(), rest.end(), is_marker)) fs::remove_all(directory, ignored);
}

bool means_no_daemon(const Reason& reason) {
  return reason.error_number() == ECONNREFUSED || reason.error_number() == ENOENT;
}

}  // namespace

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

Outcome<FabricDirectory> FabricDirectory::in(std::string_view runtime, std::string_view name) {
  if (!is_valid_name(name)) {
    return complain("bad fabric name " + in_quotes(name) + ": use 1 to " +
                    std::to_string(max_name_length) +
                    " letters, digits, '_', '-' and '.', and do not start with '-' or '.'");
  }
  std::error_code error;
  fs::path path = fs::absolute(runtime, error);
  while (path.has_relative_path() && (!path.has_filename() || path.filename() == ".")) {
    path = path.parent_path();
  }
  if (!error) path = fs::weakly_canonical(path.parent_path(), error) / path.filename();
  if (!error && path.filename() == "..") path = fs::weakly_canonical(path, error);
  if (error) return cannot("use the runtime directory", runtime, error.value());
  if (path.native().size() > max_runtime_length) {
    return cannot("use the runtime directory", runtime, ENAMETOOLONG);
  }
  return FabricDirectory(path, std::string(name));
}

Outcome<FabricDirectory> FabricDirectory::named(std::string_view name) {
  SOFTHCA_LET(runtime, runtime_from_environment());
  return in(runtime, name);
}

Outcome<FabricDirectory> FabricDirectory::unique() {
  return named("private-" + std::to_string(::getpid()) + "-" +
               std::to_string(std::random_device()()));
}

Outcome<FabricDirectory> FabricDirectory::at(std::string_view path) {
  const std::size_t slash = path.rfind('/');
  if (!path.starts_with('/')) {
    return complain(in_quotes(path) + " is not the directory of a fabric");
  }
  return in(path.substr(0, std::max<std::size_t>(slash, 1)), path.substr(slash + 1));
}

Outcome<UniqueFd> connect_if_mounted(const FabricDirectory& fabric) {
  const std::string path = fabric.path();
  struct statx status {};
  if (::statx(AT_FDCWD, path.c_str(), AT_SYMLINK_NOFOLLOW, 0, &status) != 0 ||
      (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) == 0) {
    return UniqueFd();
  }
  SOFTHCA_TRY(check_trusted("fabric directory", path, closed_to_others));
  auto connection = connect_to(path.c_str());
  if (connection) return std::move(*connection);
  return cannot("reach the fabric that is mounted at", path, connection.error().error_number());
}

Outcome<std::optional<RuntimeLock>> RuntimeLock::acquire(const FabricDirectory& fabric,
                                                         IfMissing if_missing, Duration patience) {
  const std::string& path = fabric.runtime();
  const Instant deadline = monotonic_now() + patience;
  // The last fabric to end removes the directory, possibly between any two of these steps.
  while (true) {
    if (if_missing == IfMissing::create && ::mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) {
      return complain(cannot("create the runtime directory", path).value().text + advice);
    }
    UniqueFd directory = open_file(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
    const int error = errno;
    SOFTHCA_LET(present, check_trusted("runtime directory", path, 0));
    if (!present && if_missing == IfMissing::give_up) return std::nullopt;
    if (!directory && error != ENOENT) return cannot("open the runtime directory", path, error);
    if (!directory || !is_still_at(directory, path)) continue;
    SOFTHCA_TRY(lock_directory(directory, path, deadline));
    if (is_still_at(directory, path)) return RuntimeLock(fabric, std::move(directory));
  }
}

RuntimeLock::~RuntimeLock() {
  if (!runtime_) return;
  const std::string name = fs::path(fabric_.runtime()).filename();
  if (name == "softhca" || name == name_in_shared_directory()) ::rmdir(fabric_.runtime().c_str());
  // A child between fork and exec may still share the descriptor.
  ::flock(runtime_.get(), LOCK_UN);
}

Outcome<UniqueFd> RuntimeLock::connect() const {
  const std::string path = fabric_.path();
  SOFTHCA_LET(present, check_trusted("fabric directory", path, closed_to_others));
  if (!present) return UniqueFd();
  auto connection = connect_to(path.c_str());
  if (connection) return std::move(*connection);
  if (means_no_daemon(connection.error())) return UniqueFd();
  return cannot("reach the fabric in", path, connection.error().error_number());
}

Outcome<UniqueFd> RuntimeLock::create_fabric() const {
  const std::string path = fabric_.path();
  remove_fabric();
  if (::mkdir(path.c_str(), 0700) != 0) {
    if (errno != EEXIST) return cannot("create", path);
    return complain(in_quotes(path) + " holds files that are not a fabric's; use another name");
  }
  const UniqueFd lease(::open((path + "/lease").c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, 0600));
  auto listener = lease ? listen_in(path.c_str()) : refuse_with_errno();
  if (listener) return std::move(*listener);
  remove_fabric();
  return cannot("create a fabric in", path, listener.error().error_number());
}

void RuntimeLock::remove_fabric() const { remove_if_fabric(fabric_.path()); }

void RuntimeLock::sweep() const {
  for (const fs::path& entry : entries_of(fabric_.runtime())) {
    if (!is_fabric(entry)) continue;
    const auto connection = connect_to(entry.c_str());
    if (!connection && means_no_daemon(connection.error())) remove_if_fabric(entry);
  }
}

}  // namespace softhca::control
