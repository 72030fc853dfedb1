// Entering a host, and `softhca host`.
#include "cli/hosts.hpp"

#include <fcntl.h>
#include <linux/capability.h>
#include <linux/nsfs.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>

#include <filesystem>

#include "abi/control/launching.hpp"
#include "abi/control/lifetime.hpp"
#include "abi/control/tree_layout.hpp"
#include "base/packing.hpp"
#include "base/text.hpp"
#include "cli/client.hpp"
#include "cli/commands.hpp"
#include "cli/join.hpp"
#include "config/hosts.hpp"

namespace softhca::cli {
namespace {

using control::HostRequest;

Outcome<Answer> ask_about_host(const FabricDirectory& fabric, const HostRequest& request) {
  return ask_running(fabric, request_of(control::Request::host, request));
}

/// `exec` takes all capabilities from an ordinary user, and then no program could go on to another
/// host. The two that `setns` needs stay. They count only inside the hosts' user namespace.
bool keep_capabilities_for_setns() {
  constexpr std::array kept{CAP_SYS_ADMIN, CAP_SYS_CHROOT};
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  if (::syscall(SYS_capget, &header, sets.data()) != 0) return false;
  for (const int capability : kept) sets[0].inheritable |= 1U << capability;
  return ::syscall(SYS_capset, &header, sets.data()) == 0 &&
         std::ranges::all_of(kept, [](long capability) {
           return ::prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, capability, 0L, 0L) == 0;
         });
}

Outcome<> enter_namespaces(const std::vector<UniqueFd>& spaces, const std::string& name) {
  if (spaces.empty()) return {};
  const UniqueFd here = open_file(".", O_PATH | O_DIRECTORY);
  std::error_code error;
  const std::string path = std::filesystem::current_path(error);
  // EINVAL says that this process is in that user namespace already.
  const UniqueFd user(::ioctl(spaces.front().get(), NS_GET_USERNS));
  const bool has_user =
      ::setns(user.get(), CLONE_NEWUSER) == 0 ? keep_capabilities_for_setns() : errno == EINVAL;
  const auto enter = [](const UniqueFd& space) { return ::setns(space.get(), 0) == 0; };
  if (!has_user || !std::ranges::all_of(spaces, enter))
    return cannot("enter the namespaces of", name);
  // The path may lead through a directory that the user cannot search, or into /dev/shm.
  if (::chdir(path.c_str()) != 0 && here && ::fchdir(here.get()) != 0) return cannot("enter", path);
  return {};
}

void put_ssh_on_path(const FabricDirectory& fabric) {
  const std::string folder =
      std::filesystem::path(fabric.path() + std::string(control::ssh_file)).parent_path();
  const std::string path = std::getenv("PATH") != nullptr ? std::getenv("PATH") : "/bin:/usr/bin";
  if (folder.find(':') != folder.npos || path.starts_with(folder + ":")) return;
  ::setenv("PATH", (folder + ":" + path).c_str(), 1);
}

}  // namespace

Outcome<config::Description> running_description(const FabricDirectory& fabric) {
  SOFTHCA_LET(daemon, connect_if_running(fabric));
  if (!daemon) return complain(mention(fabric) + " is not running");
  return config::load(fabric.path());
}

std::optional<std::uint32_t> enclosing_host(const FabricDirectory& fabric,
                                            const config::Description& description) {
  if (control::variable(control::directory_variable) != fabric.path()) return std::nullopt;
  const auto host = config::find_host(description, control::variable(control::host_variable));
  return host ? std::optional(*host) : std::nullopt;
}

Outcome<std::string> enter_host(const FabricDirectory& fabric,
                                const config::Description& description, std::uint32_t host,
                                std::uint32_t from) {
  const std::string name = config::hosts_of(description)[host].name;
  SOFTHCA_LET(answer, ask_about_host(fabric, {HostRequest::Action::enter, host, from}));
  SOFTHCA_TRY(enter_namespaces(answer.reply.descriptors, name));
  const ByteView body = answer.reply.body;
  const auto entry = load_prefix<control::HostEntry>(body);
  ::setenv(control::host_variable, name.c_str(), 1);
  ::setenv(control::host_address_variable, entry.address.data(), 1);
  ::setenv(control::boot_variable, entry.boot_id.data(), 1);
  ::setenv(control::view_variable, config::devices_of_host(description, host).text().c_str(), 1);
  ::unsetenv(control::no_access_variable);
  if (std::getenv("HOSTNAME") != nullptr) ::setenv("HOSTNAME", name.c_str(), 1);
  put_ssh_on_path(fabric);
  return printable(control::text_in(bytes_after<control::HostEntry>(body)));
}

void exec_on_host(const std::string& path, std::vector<std::string> command) {
  ::syscall(SYS_execve, path.c_str(), exec_arguments(command).data(), environ);
  if (errno != ENOEXEC) return;
  command.front() = path;
  command.insert(command.begin(), "/bin/sh");
  ::syscall(SYS_execve, "/bin/sh", exec_arguments(command).data(), environ);
}

std::string tree_directory(const FabricDirectory& fabric) {
  const std::string host = control::variable(control::host_variable);
  return fabric.path() + (host.empty() ? "" : std::string(control::host_folder_prefix) + host);
}

int change_host(const FabricDirectory& fabric, const std::string& name, const std::string& change) {
  // In the order of HostRequest::Action.
  constexpr std::array<std::string_view, 4> changes{"crash", "freeze", "resume", "boot"};
  const auto* found = std::ranges::find(changes, lowercase(change));
  if (found == changes.end()) {
    return fail({"a host can " + list_of(changes) + ", not " + in_quotes(change)}, exit_usage);
  }
  const auto description = running_description(fabric);
  if (!description) return fail(description.error());
  const auto host = config::find_host(*description, name);
  if (!host) return fail(host.error(), exit_usage);
  const auto action = static_cast<HostRequest::Action>(found - changes.begin());
  const auto answer = ask_about_host(fabric, {action, *host});
  if (!answer) return fail(answer.error());
  if (!answer->reply.body.empty()) warn(printable(control::text_in(answer->reply.body)));
  return 0;
}

}  // namespace softhca::cli
