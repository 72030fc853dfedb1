#include "preload/environment.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <array>
#include <atomic>
#include <charconv>
#include <climits>
#include <optional>
#include <string_view>

#include "abi/control/explaining.hpp"
#include "abi/control/hosts.hpp"
#include "abi/control/launching.hpp"
#include "abi/control/recording.hpp"
#include "abi/control/socket.hpp"
#include "abi/control/tree_layout.hpp"
#include "base/device_set.hpp"
#include "base/host_names.hpp"
#include "base/placement.hpp"

namespace softhca::preload {
namespace {

// Threads that race to fill these in write the same values.
SOFTHCA_BULKY_START_USED std::array<char, PATH_MAX> directory_path;
std::array<char, DeviceSet::max_text_size + 1> view_text;
std::array<char, control::host_folder_prefix.size() + max_host_name + 1> host_folder_text;
std::array<char, sizeof(control::HostEntry::address)> host_address_text;
bool use_pointers = true;
bool quiet = false;
bool locked_out = false;
std::atomic<bool> captured;
/// Our variables, each with its null character, if one of them is needed later.
SOFTHCA_BULKY std::array<char, 5 * std::size_t{PATH_MAX}> kept_text;
std::size_t kept_size = 0;

/// The value, if `entry` sets that variable.
std::optional<std::string_view> value_in(std::string_view entry, std::string_view name) {
  if (!entry.starts_with(name) || !entry.substr(name.size()).starts_with('=')) return std::nullopt;
  return entry.substr(name.size() + 1);
}

/// Not getenv, which some programs replace with one that is not ready this early.
template <class Visit>
void for_each_of_our_variables(Visit visit) {
  constexpr std::string_view prefix = control::variable_prefix;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (**entry == prefix[0] && std::string_view(*entry).starts_with(prefix)) visit(*entry);
  }
}

[[gnu::noinline]] void keep_variables() {
  std::size_t size = 0;
  for_each_of_our_variables([&](std::string_view entry) {
    if (size + entry.size() >= kept_text.size()) return;
    size += entry.copy(kept_text.data() + size, entry.size()) + 1;
  });
  kept_size = size;
  const std::string_view owner = kept_variable(control::owner_variable);
  if (uid_t uid = 0; std::from_chars(owner.begin(), owner.end(), uid).ec == std::errc{}) {
    control::named_owner = uid;
  }
}

[[gnu::noinline]] void note_host(std::string_view name) {
  char* folder = host_folder_text.data();
  name.copy(folder + control::host_folder_prefix.copy(folder, control::host_folder_prefix.size()),
            max_host_name);
}

[[gnu::flatten]] SOFTHCA_EVERYDAY void capture() {
  // A sanitizer may call a hook before libc has set `environ`.
  if (captured.load(std::memory_order_acquire) || environ == nullptr) return;
  bool has_rare_one = false;
  for_each_of_our_variables([&](std::string_view entry) {
    if (const auto path = value_in(entry, control::directory_variable)) {
      if (path->starts_with('/') && path->size() < directory_path.size()) {
        path->copy(directory_path.data(), path->size());
      }
    } else if (const auto view = value_in(entry, control::view_variable)) {
      if (DeviceSet::is_text(*view)) view->copy(view_text.data(), view->size());
    } else if (const auto host = value_in(entry, control::host_variable)) {
      if (!host->empty()) note_host(*host);
      has_rare_one = true;
    } else if (const auto address = value_in(entry, control::host_address_variable)) {
      address->copy(host_address_text.data(), host_address_text.size() - 1);
    } else if (const auto memory = value_in(entry, control::memory_variable)) {
      use_pointers = *memory != "copy";
    } else if (const auto text = value_in(entry, control::quiet_variable)) {
      quiet = !text->empty();
    } else if (value_in(entry, control::sticky_variable) ||
               value_in(entry, control::owner_variable) ||
               value_in(entry, control::no_access_variable) ||
               value_in(entry, control::run_log_variable)) {
      has_rare_one = true;
    }
  });
  if (has_rare_one) keep_variables();
  captured.store(true, std::memory_order_release);
}

/// Keeps the fabric alive while this process or a fork of it lives. The mapping holds the lock, so
/// the program sees no descriptor and cannot close it.
void take_lease(const UniqueFd& fabric) {
  const UniqueFd lease(::syscall(SYS_openat, fabric.get(), "lease", O_RDONLY | O_CLOEXEC));
  if (lease && ::syscall(SYS_flock, lease.get(), LOCK_SH) == 0) {
    ::syscall(SYS_mmap, 0L, 1L, PROT_NONE, MAP_SHARED, lease.get(), 0L);
  }
}

/// Once a fabric has gone, anybody may make its path in /tmp again.
bool is_somebody_elses(const UniqueFd& fabric) {
  struct stat status {};
  return ::syscall(SYS_fstat, fabric.get(), &status) == 0 && !control::is_trusted(status.st_uid);
}

[[gnu::constructor, gnu::flatten]] void start() {
  const int saved = errno;
  if (fabric_directory() != nullptr) {
    // Not open_file, whose code lies on a page that would be faulted in for this alone.
    const UniqueFd fabric(
        ::syscall(SYS_openat, AT_FDCWD, directory_path.data(), O_PATH | O_DIRECTORY | O_CLOEXEC));
    if (is_somebody_elses(fabric)) {
      directory_path[0] = '\0';
      locked_out = true;
    } else {
      take_lease(fabric);
    }
  }
  errno = saved;
}

}  // namespace

SOFTHCA_EVERYDAY const char* fabric_directory() {
  capture();
  return directory_path[0] != '\0' ? directory_path.data() : nullptr;
}

bool is_locked_out() { return locked_out; }

std::string_view kept_variables() { return {kept_text.data(), kept_size}; }

std::string_view kept_variable(std::string_view name) {
  for (std::string_view rest = kept_variables(); !rest.empty();) {
    const std::string_view entry = rest.data();
    if (const auto value = value_in(entry, name)) return *value;
    rest.remove_prefix(entry.size() + 1);
  }
  return {};
}

bool is_quiet() {
  capture();
  return quiet;
}

std::string_view device_view() {
  capture();
  return view_text.data();
}

SOFTHCA_EVERYDAY std::string_view host_folder() {
  return fabric_directory() != nullptr ? host_folder_text.data() : "";
}

SOFTHCA_EVERYDAY std::string_view host_name() {
  const std::string_view folder = host_folder();
  return folder.empty() ? folder : folder.substr(control::host_folder_prefix.size());
}

std::string_view host_address() { return host_name().empty() ? "" : host_address_text.data(); }

SOFTHCA_EVERYDAY bool shares_machine() {
  capture();
  return std::string_view(host_address_text.data(), 4) == "127." && !host_name().empty();
}

bool may_use_pointers() {
  capture();
  return use_pointers;
}

}  // namespace softhca::preload
