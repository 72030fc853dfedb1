// Starting another program. Its environment stays as it is, with three exceptions: `--sticky` puts
// our variables back, a program stays on its parent's host, and a program on musl, which could not
// start with our library, goes without. All of this may run in a child of `vfork`, so what is
// needed until `exec` lies on the stack.
#include <alloca.h>
#include <spawn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <cstdlib>
#include <cstring>
#include <string>

#include "abi/control/hosts.hpp"
#include "abi/control/launching.hpp"
#include "abi/control/program_file.hpp"
#include "abi/control/protocol.hpp"
#include "abi/control/tree_layout.hpp"
#include "preload/environment.hpp"
#include "preload/explanations.hpp"
#include "preload/next.hpp"
#include "preload/paths.hpp"

namespace softhca::preload {
namespace {

using Words = char* const*;
enum class Search : bool { no, yes };
enum class Change : std::uint8_t { none, leave_fabric, stay_in_fabric };

#if defined(__x86_64__)
constexpr const char* musl_loader = "/lib/ld-musl-x86_64.so.1";
#elif defined(__aarch64__)
constexpr const char* musl_loader = "/lib/ld-musl-aarch64.so.1";
#else
constexpr const char* musl_loader = "/lib/ld-musl-powerpc64le.so.1";
#endif

constexpr std::string_view preload_variable = "LD_PRELOAD";

[[gnu::always_inline]] inline bool sets(const char* entry, std::string_view name) {
  return entry[0] == name[0] && std::strncmp(entry, name.data(), name.size()) == 0 &&
         entry[name.size()] == '=';
}

/// Null if it is not set.
SOFTHCA_EVERYDAY const char* value_of(Words environment, std::string_view name) {
  for (Words entry = environment; entry != nullptr && *entry != nullptr; ++entry) {
    if (sets(*entry, name)) return *entry + name.size() + 1;
  }
  return nullptr;
}

SOFTHCA_EVERYDAY bool preloads_us(Words environment) {
  const char* list = value_of(environment, preload_variable);
  return list != nullptr && std::strstr(list, control::library_name.data()) != nullptr;
}

SOFTHCA_EVERYDAY bool is_in_fabric(Words environment) {
  return preloads_us(environment) && value_of(environment, control::directory_variable) != nullptr;
}

control::ProgramFile find_program(const char* name, Search search) {
  if (search == Search::no || std::strchr(name, '/') != nullptr) return control::ProgramFile(name);
  const char* variable = value_of(environ, "PATH");
  for (std::string_view rest = variable != nullptr ? variable : "/bin:/usr/bin";;) {
    const std::string_view directory = rest.substr(0, rest.find(':'));
    PathBuffer path;
    path.append(directory.empty() ? "." : directory);
    path.append("/");
    path.append(name);
    if (directory.size() == rest.size() ||
        ::syscall(SYS_faccessat, AT_FDCWD, path.c_str(), X_OK) == 0) {
      return control::ProgramFile(path.c_str());
    }
    rest.remove_prefix(directory.size() + 1);
  }
}

[[gnu::noinline]] Change decide(const char* name, Search search, Words environment) {
  const auto explain = [&](const char* why) {
    explanations::say("'" + std::string(name) + "' will see no adapter: " + why);
  };
  const control::ProgramFile program = find_program(name, search);
  if (program.format() == control::ProgramFile::Format::musl) {
    if (!preloads_us(environment)) return Change::none;
    explain("it is built on musl, and softhca needs glibc");
    return Change::leave_fabric;
  }
  if (is_in_fabric(environment)) return Change::none;
  if (!kept_variable(control::sticky_variable).empty()) return Change::stay_in_fabric;
  if (program.needs_rdma_core()) {
    explain(
        "its environment lacks softhca's variables\n"
        "  'softhca run --sticky' puts them back");
  }
  return Change::none;
}

SOFTHCA_EVERYDAY Change change_for(const char* name, Search search, Words environment) {
  if (name == nullptr || fabric_directory() == nullptr) return Change::none;
  const int saved = errno;
  const bool ordinary =
      is_in_fabric(environment) && ::syscall(SYS_faccessat, AT_FDCWD, musl_loader, F_OK) != 0;
  const Change change = ordinary ? Change::none : decide(name, search, environment);
  errno = saved;
  return change;
}

/// `text` has room for the old LD_PRELOAD and ours, and `entries` for the old ones and ours.
void rewrite(Words environment, Change change, char* text, const char** entries) {
  const bool stays = change == Change::stay_in_fabric;
  const auto append = [&](std::string_view part) { text += part.copy(text, part.size()); };
  *entries++ = text;
  append("LD_PRELOAD=");
  const char* list = value_of(environment, preload_variable);
  control::for_each_other_preload(list != nullptr ? list : "", [&](std::string_view entry) {
    append(entry);
    append(":");
  });
  if (stays) append(kept_variable(control::sticky_variable));
  *text = '\0';

  for (Words entry = environment; entry != nullptr && *entry != nullptr; ++entry) {
    if (!sets(*entry, preload_variable)) *entries++ = *entry;
  }
  if (stays && value_of(environment, "ASAN_OPTIONS") == nullptr) {
    *entries++ = ++text;
    append("ASAN_OPTIONS=");
    append(control::sanitizer_option);
    *text = '\0';
  }
  for (std::string_view rest = stays ? kept_variables() : ""; !rest.empty();) {
    const std::string_view entry = rest.data();
    if (value_of(environment, entry.substr(0, entry.find('='))) == nullptr) {
      *entries++ = entry.data();
    }
    rest.remove_prefix(entry.size() + 1);
  }
  *entries = nullptr;
}

template <class Start>
[[gnu::noinline]] int start_changed(Words environment, Change change, Start start) {
  constexpr std::size_t names_and_option = 64, own_entries = 3;
  std::size_t count = std::ranges::count(kept_variables(), '\0') + own_entries;
  for (Words entry = environment; entry != nullptr && *entry != nullptr; ++entry) ++count;
  const char* list = value_of(environment, preload_variable);
  const std::size_t size = (list != nullptr ? std::strlen(list) : 0) +
                           kept_variable(control::sticky_variable).size() + names_and_option;
  auto* text = static_cast<char*>(alloca(size));
  auto* entries = static_cast<const char**>(alloca(count * sizeof(char*)));
  rewrite(environment, change, text, entries);
  return start(const_cast<Words>(entries));
}

/// Some launchers send their whole environment along, and ours would then name their host.
SOFTHCA_EVERYDAY bool names_other_host(Words environment) {
  if (host_name().empty()) return false;
  const char* fabric = value_of(environment, control::directory_variable);
  const char* host = value_of(environment, control::host_variable);
  return fabric != nullptr && std::strcmp(fabric, fabric_directory()) == 0 &&
         (host == nullptr || host != host_name());
}

template <class Start>
[[gnu::noinline]] int start_on_own_host(Words environment, Start start) {
  static constexpr std::array of_host{control::host_variable, control::host_address_variable,
                                      control::boot_variable, control::view_variable,
                                      control::no_access_variable};
  std::size_t count = 0;
  while (environment[count] != nullptr) ++count;
  auto* entries = static_cast<const char**>(alloca((count + of_host.size() + 1) * sizeof(char*)));
  const char** end =
      std::remove_copy_if(environment, environment + count, entries, [](char* entry) {
        return std::ranges::any_of(of_host, [=](const char* name) { return sets(entry, name); });
      });
  for (const std::string_view name : of_host) {
    if (const char* value = kept_variable(name).data()) *end++ = value - name.size() - 1;
  }
  *end = nullptr;
  return start(const_cast<Words>(entries));
}

/// Some launchers name the machine's ssh by its path.
template <class Start>
[[gnu::noinline]] int start_own_ssh(Words environment, Start start) {
  PathBuffer path;
  path.append(fabric_directory());
  path.append(control::ssh_file);
  return start(path.c_str(), environment);
}

SOFTHCA_EVERYDAY bool means_own_ssh(const char* name, Words environment) {
  return name != nullptr && !host_name().empty() && control::is_machines_ssh(name) &&
         is_in_fabric(environment);
}

/// Calls `start` with the program and the environment that it is to have.
template <class Start>
[[gnu::always_inline]] inline int starting(const char* name, Search search, Words environment,
                                           Start start) {
  const Change change = change_for(name, search, environment);
  const auto with = [=](Words given) {
    return means_own_ssh(name, given) ? start_own_ssh(given, start) : start(name, given);
  };
  const auto changed = [=](Words given) {
    return change == Change::none ? with(given) : start_changed(given, change, with);
  };
  return names_other_host(environment) ? start_on_own_host(environment, changed)
                                       : changed(environment);
}

/// Calls `start` with the arguments of `execl` as an array, and leaves `rest` after their null.
template <class Start>
int with_listed_arguments(const char* first, va_list& rest, Start start) {
  va_list counted;
  va_copy(counted, rest);
  std::size_t count = 0;
  for (const char* word = first; word != nullptr; word = va_arg(counted, const char*)) ++count;
  va_end(counted);
  auto* words = static_cast<const char**>(alloca((count + 1) * sizeof(char*)));
  words[0] = first;
  for (std::size_t i = 1; i <= count; ++i) words[i] = va_arg(rest, const char*);
  return start(const_cast<Words>(words));
}

}  // namespace
}  // namespace softhca::preload

using namespace softhca::preload;

SOFTHCA_HOOK int execve(const char* path, Words arguments, Words environment) noexcept {
  return starting(path, Search::no, environment, [=](const char* real, Words given) {
    return SOFTHCA_NEXT(execve)(real, arguments, given);
  });
}

SOFTHCA_HOOK int execvpe(const char* name, Words arguments, Words environment) noexcept {
  return starting(name, Search::yes, environment, [=](const char* real, Words given) {
    return SOFTHCA_NEXT(execvpe)(real, arguments, given);
  });
}

SOFTHCA_HOOK int execv(const char* path, Words arguments) noexcept {
  return execve(path, arguments, environ);
}

SOFTHCA_HOOK int execvp(const char* name, Words arguments) noexcept {
  return execvpe(name, arguments, environ);
}

/// `call` may use `arguments`, and `rest` for what follows them.
#define SOFTHCA_LISTED_EXEC_HOOK(function, call)                                                  \
  SOFTHCA_HOOK int function(const char* path, const char* first, ...) noexcept {                  \
    va_list rest;                                                                                 \
    va_start(rest, first);                                                                        \
    const int result = with_listed_arguments(first, rest, [&](Words arguments) { return call; }); \
    va_end(rest);                                                                                 \
    return result;                                                                                \
  }

SOFTHCA_LISTED_EXEC_HOOK(execl, execv(path, arguments))
SOFTHCA_LISTED_EXEC_HOOK(execlp, execvp(path, arguments))
SOFTHCA_LISTED_EXEC_HOOK(execle, execve(path, arguments, va_arg(rest, Words)))

#define SOFTHCA_SPAWN_HOOK(function, search)                                             \
  SOFTHCA_HOOK int function(                                                             \
      pid_t* child, const char* path, const posix_spawn_file_actions_t* actions,         \
      const posix_spawnattr_t* attributes, Words arguments, Words environment) {         \
    return starting(path, search, environment, [=](const char* real, Words given) {      \
      return SOFTHCA_NEXT(function)(child, real, actions, attributes, arguments, given); \
    });                                                                                  \
  }

SOFTHCA_SPAWN_HOOK(posix_spawn, Search::no)
SOFTHCA_SPAWN_HOOK(posix_spawnp, Search::yes)
