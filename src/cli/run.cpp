// `softhca run`: joins a fabric, and becomes the program with the preload library in it.
#include <sys/stat.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "abi/control/explaining.hpp"
#include "abi/control/launching.hpp"
#include "abi/control/lifetime.hpp"
#include "abi/control/recording.hpp"
#include "abi/control/tree_layout.hpp"
#include "base/text.hpp"
#include "cli/client.hpp"
#include "cli/commands.hpp"
#include "cli/device_view.hpp"
#include "cli/hosts.hpp"
#include "cli/join.hpp"
#include "cli/mount_sysfs.hpp"
#include "cli/program.hpp"
#include "cli/supervised_run.hpp"
#include "config/files.hpp"
#include "config/hosts.hpp"

namespace softhca::cli {
namespace {

namespace fs = std::filesystem;

using control::library_name;
using control::strict_library_name;
using control::variable;

/// The loader splits LD_PRELOAD at spaces and colons, expands `$`, and knows no escape.
Outcome<std::string> loadable_path(const std::string& library, const std::string& directory,
                                   int daemon_pid) {
  const auto is_plain = [](const std::string& path) {
    return path.find_first_of(" :$") == std::string::npos;
  };
  if (is_plain(library)) return library;
  const std::string name = fs::path(library).filename();
  const std::string link = directory + "/" + name;
  if (::symlink(library.c_str(), link.c_str()) != 0 && errno != EEXIST)
    return cannot("create", link);
  if (is_plain(link)) return link;
  // The daemon works in its fabric's directory.
  return "/proc/" + std::to_string(daemon_pid) + "/cwd/" + name;
}

/// Ours go last: a library that hooks the same calls then reaches ours as if it were libc.
void set_preloads(const std::string& ours) {
  std::string list;
  control::for_each_other_preload(variable("LD_PRELOAD"),
                                  [&](std::string_view entry) { list.append(entry).append(":"); });
  ::setenv("LD_PRELOAD", (list + ours).c_str(), 1);
}

std::string sanitizer_options() {
  std::string ours(control::sanitizer_option);
  std::string existing = variable("ASAN_OPTIONS");
  if (existing.empty()) return ours;
  return existing.find(ours) != std::string::npos ? existing : existing + ":" + ours;
}

/// Only a strict fabric has one here.
std::optional<std::uint64_t> strict_seed(const control::FabricDirectory& fabric) {
  constexpr std::size_t longest_seed = 20;
  const auto text = config::read_file(fabric.path() + control::strict_file, longest_seed);
  if (!text) return std::nullopt;
  return parse_number("", *text, 0, UINT64_MAX).value_or(0);
}

/// A private fabric is as strict as the one around it and has its seed, unless it is given its own.
void inherit_from_enclosing(config::Description& description) {
  const auto enclosing = FabricDirectory::at(variable(control::directory_variable));
  if (!enclosing) return;
  const auto outer = config::load(enclosing->path());
  if (!outer) return;
  if (!description.strict) description.strict = outer->strict;
  if (!description.seed) description.seed = outer->seed ? outer->seed : strict_seed(*enclosing);
}

Outcome<> go_to_host(const FabricDirectory& fabric, const config::Description& description,
                     const RunOptions& options) {
  if (!description.has_hosts() && !options.host) return {};
  const std::optional<std::uint32_t> here = enclosing_host(fabric, description);
  SOFTHCA_LET(host,
              options.host ? config::find_host(description, *options.host) : here.value_or(0));
  if (host == here) return {};
  SOFTHCA_LET(warning, enter_host(fabric, description, host));
  if (!warning.empty() && !options.quiet && variable(control::quiet_variable).empty())
    warn(warning);
  return {};
}

/// What holds in one fabric alone.
Outcome<> set_view(const control::FabricDirectory& fabric, const RunOptions& options) {
  if (variable(control::directory_variable) != fabric.path()) {
    for (const char* name :
         {control::view_variable, control::no_access_variable, control::owner_variable,
          control::host_variable, control::host_address_variable}) {
      ::unsetenv(name);
    }
  }
  SOFTHCA_LET(description, config::load(fabric.path()));
  SOFTHCA_TRY(go_to_host(fabric, description, options));
  if (options.devices) {
    SOFTHCA_LET(view, make_view(fabric, description, *options.devices));
    ::setenv(control::view_variable, view.c_str(), 1);
  }
  if (options.no_access) {
    SOFTHCA_TRY(find_devices(description, "--no-access", *options.no_access));
    std::string list = lowercase(*options.no_access);
    std::erase_if(list, [](unsigned char c) { return std::isspace(c) != 0; });
    ::setenv(control::no_access_variable, list.c_str(), 1);
  }
  if (!description.allowed_users.empty()) {
    ::setenv(control::owner_variable, std::to_string(::geteuid()).c_str(), 1);
  }
  return {};
}

Outcome<> prepare_for(const std::string& program, const control::FabricDirectory& fabric,
                      const RunOptions& options) {
  const std::string root =
      tree_directory(fabric) + std::string(control::tree_root) + variable(control::view_variable);
  if (options.mount_sysfs) SOFTHCA_TRY(mount_sysfs(root));
  const control::ProgramFile file(program.c_str());
  const auto unmounted = options.mount_sysfs ? std::nullopt : std::optional(root + "/sys");
  const auto obstacle = obstacle_to_serving(program, file, unmounted);
  if (obstacle && variable(control::quiet_variable).empty()) warn(*obstacle);
  // Its loader would not start it otherwise.
  if (file.format() == control::ProgramFile::Format::musl) set_preloads("");
  return {};
}

int fail_to_execute(const std::string& name, int error) {
  if (error == ENOENT && name.find('/') == std::string::npos) {
    return fail({"cannot run " + in_quotes(name) + ": command not found"}, exit_not_found);
  }
  return fail(cannot("run", name, error).value(),
              error == ENOENT || error == ENOTDIR ? exit_not_found : exit_not_executable);
}

}  // namespace

Outcome<Installation> find_installation() {
  std::error_code error;
  const fs::path executable = fs::read_symlink("/proc/self/exe", error);
  if (error) return cannot("read", "/proc/self/exe", error.value());
  const std::string library = executable.parent_path().parent_path() / "lib/softhca" / library_name;
  if (::access(library.c_str(), R_OK) != 0) return cannot("read the preload library", library);
  return Installation{executable, library};
}

Outcome<> enter_fabric(const FabricChoice& choice, const RunOptions& options) {
  SOFTHCA_LET(installation, find_installation());
  const mode_t users_mask = ::umask(077);
  // A low `ulimit -f` must give an error, and not a silent death.
  const auto users_handler = std::signal(SIGXFSZ, SIG_IGN);
  const Outcome<int> daemon_pid = join(choice, installation.executable);
  std::signal(SIGXFSZ, users_handler);
  ::umask(users_mask);
  SOFTHCA_TRY(daemon_pid);
  SOFTHCA_LET(library, loadable_path(installation.library, choice.fabric.path(), *daemon_pid));
  if (strict_seed(choice.fabric)) {
    const std::string path = fs::path(installation.library).replace_filename(strict_library_name);
    if (::access(path.c_str(), R_OK) != 0) return cannot("read the library for --strict", path);
    SOFTHCA_LET(strict_library, loadable_path(path, choice.fabric.path(), *daemon_pid));
    library = strict_library + ":" + library;
  }
  SOFTHCA_TRY(set_view(choice.fabric, options));
  set_preloads(library);
  if (options.sticky || !variable(control::sticky_variable).empty()) {
    ::setenv(control::sticky_variable, library.c_str(), 1);
  }
  ::setenv("ASAN_OPTIONS", sanitizer_options().c_str(), 1);
  ::setenv(control::directory_variable, choice.fabric.path().c_str(), 1);
  if (options.quiet) ::setenv(control::quiet_variable, "1", 1);
  if (options.memory) ::setenv(control::memory_variable, options.memory->c_str(), 1);
  return {};
}

int run(RunOptions options) {
  const auto fabric =
      options.is_private ? control::FabricDirectory::unique() : choose_fabric(options.fabric);
  if (!fabric) return fail(fabric.error(), exit_usage);
  const std::string& name = options.command.front();
  auto program = find_program(name);
  const bool is_ssh = name == "ssh" || control::is_machines_ssh(name);
  if (!program && !is_ssh) return fail_to_execute(name, program.error().error_number());

  if (options.is_private) inherit_from_enclosing(options.wanted.description);
  // The enclosing run knows nothing of this fabric, whose daemon has to be asked at the end.
  const bool leaves_logged_run = !variable(control::run_log_variable).empty() &&
                                 variable(control::directory_variable) != fabric->path();
  const FabricChoice choice{
      .fabric = *fabric,
      .wanted = options.wanted,
      .is_private = options.is_private,
      .only_joins = options.host && !options.is_private && !options.wanted.description.has_hosts()};
  if (options.host) {
    const auto described =
        choice.only_joins ? running_description(*fabric) : options.wanted.description;
    if (!described) return fail(described.error());
    const auto host = config::find_host(*described, *options.host);
    if (!host) return fail(host.error(), exit_usage);
  }
  if (const Outcome<> entered = enter_fabric(choice, options); !entered)
    return fail(entered.error());
  if (is_ssh && !variable(control::host_variable).empty()) {
    program = fabric->path() + std::string(control::ssh_file);
  }
  if (!program) return fail_to_execute(name, program.error().error_number());
  if (const Outcome<> ready = prepare_for(*program, *fabric, options); !ready) {
    return fail(ready.error());
  }
  if (const auto seed = strict_seed(*fabric);
      seed || options.report || options.trace || options.suppressions_file || leaves_logged_run) {
    if (const Outcome<> forked = fork_supervised(*fabric, options, seed); !forked) {
      return fail(forked.error());
    }
  }

  if (variable(control::host_variable).empty()) {
    // Unlike execv, this gives a script without "#!" to the shell.
    ::execvp(program->c_str(), exec_arguments(options.command).data());
  } else {
    exec_on_host(*program, options.command);
  }
  if (errno != ENOENT) return fail_to_execute(name, errno);
  const auto interpreter = control::interpreter_of(program->c_str());
  return fail({"cannot run " + in_quotes(name) + ": its " +
               (interpreter ? "interpreter " + in_quotes(interpreter->data()) : "dynamic loader") +
               " was not found"},
              exit_not_found);
}

}  // namespace softhca::cli
