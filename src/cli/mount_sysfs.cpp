#include "cli/mount_sysfs.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <filesystem>
#include <vector>

#include "abi/control/tree_layout.hpp"
#include "base/directory.hpp"
#include "base/system.hpp"
#include "host/user_namespace.hpp"

namespace softhca::cli {
namespace {

Outcome<> enter_mount_namespace() {
  if (const auto made = host::unshare_as_any_user(CLONE_NEWNS); !made) {
    return complain("--mount-sysfs needs a mount namespace: " + made.error().text);
  }
  // So that the machine sees none of the mounts.
  if (::mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr) == 0) return {};
  return cannot("isolate the mounts below", "/");
}

/// By a descriptor, a directory is still there when it has been covered. Nor does the preload
/// library of an enclosing `run` redirect such a path.
class HeldDirectory {
 public:
  explicit HeldDirectory(const std::string& path)
      : directory_(open_file(path.c_str(), O_PATH | O_DIRECTORY)) {}

  explicit operator bool() const { return static_cast<bool>(directory_); }
  [[nodiscard]] std::string path() const {
    return "/proc/self/fd/" + std::to_string(directory_.get()) + "/";
  }
  [[nodiscard]] std::vector<std::string> names() const {
    std::vector<std::string> names;
    for (const auto& entry : entries_of(path())) names.push_back(entry.filename());
    return names;
  }

 private:
  UniqueFd directory_;
};

/// A link is copied, and anything else is bound.
Outcome<> show_at(const std::string& source, const std::string& target) {
  std::error_code error;
  const auto status = std::filesystem::symlink_status(source, error);
  if (is_symlink(status)) {
    std::filesystem::copy_symlink(source, target, error);
    return error ? Outcome<>(cannot("create", target, error.value())) : Outcome<>{};
  }
  const int made = is_directory(status) ? ::mkdir(target.c_str(), 0755)
                                        : ::mknod(target.c_str(), S_IFREG | 0444, 0);
  if (made != 0 || ::mount(source.c_str(), target.c_str(), nullptr, MS_BIND | MS_REC, nullptr) != 0)
    return cannot("mount", target);
  return {};
}

Outcome<> make_read_only(const std::string& path) {
  struct statvfs now {};
  ::statvfs(path.c_str(), &now);
  // A user namespace may not drop these. The ST_ and MS_ flags have the same values.
  const unsigned long kept = now.f_flag & (ST_NOSUID | ST_NODEV | ST_NOEXEC);
  if (::mount(nullptr, path.c_str(), nullptr, MS_REMOUNT | MS_BIND | MS_RDONLY | kept, nullptr) ==
      0)
    return {};
  return cannot("make read-only", path);
}

/// sysfs takes no new entries, so a tmpfs covers the directory, and shows its old entries too.
Outcome<> cover(const control::Junction& junction, const std::string& root) {
  const HeldDirectory machine(junction.directory), fabric(root + junction.directory);
  if (!machine || !fabric) return {};
  const std::vector<std::string> machines = machine.names();
  if (::mount("softhca", junction.directory, "tmpfs", MS_NOSUID | MS_NODEV | MS_NOEXEC,
              "mode=755") != 0) {
    return cannot("mount a tmpfs on", junction.directory);
  }
  const HeldDirectory merged(junction.directory);
  for (const std::string& name : fabric.names()) {
    if (!name.starts_with(junction.prefix)) continue;
    const std::string target = merged.path() + name;
    SOFTHCA_TRY(show_at(fabric.path() + name, target));
    if (!std::filesystem::is_symlink(target)) SOFTHCA_TRY(make_read_only(target));
  }
  for (const std::string& name : machines) {
    const bool hidden = junction.prefix.empty() ? std::filesystem::exists(merged.path() + name)
                                                : name.starts_with(junction.prefix);
    if (!hidden) SOFTHCA_TRY(show_at(machine.path() + name, merged.path() + name));
  }
  return make_read_only(junction.directory);
}

}  // namespace

Outcome<> mount_sysfs(const std::string& root) {
  SOFTHCA_TRY(enter_mount_namespace());
  for (const control::Junction& junction : control::junctions) {
    if (std::string_view(junction.directory).starts_with("/sys/")) {
      SOFTHCA_TRY(cover(junction, root));
    }
  }
  return {};
}

}  // namespace softhca::cli
