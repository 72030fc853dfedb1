// What the daemon, the command line and the preload library agree on about a fabric's hosts.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace softhca::control {

/// The name and the IPv4 address of the host that a program is on.
inline constexpr const char* host_variable = "SOFTHCA_HOST";
inline constexpr const char* host_address_variable = "SOFTHCA_HOST_ADDRESS";
/// Its boot id, by which the daemon finds the host's programs.
inline constexpr const char* boot_variable = "SOFTHCA_BOOT_ID";

// In the fabric's directory.
/// As /etc/hosts: a line of "ADDRESS NAME" for each host, an empty line, and the machine's own.
inline constexpr std::string_view host_table_file = "/hosts";
/// A link to softhca, which then acts as ssh.
inline constexpr std::string_view ssh_file = "/bin/ssh";
constexpr bool is_machines_ssh(std::string_view path) {
  return path == "/usr/bin/ssh" || path == "/bin/ssh";
}
/// The host's name follows. The folder has the host's sysfs tree, and the files below.
inline constexpr std::string_view host_folder_prefix = "/host-";
inline constexpr std::string_view boot_id_file = "/boot_id";
inline constexpr std::string_view host_name_file = "/hostname";

/// A file of the machine, and what a host has in its place, relative to the host's folder.
struct HostFile {
  const char* path;
  std::string_view own;
};
inline constexpr std::array<HostFile, 4> host_files{{
    {"/proc/sys/kernel/random/boot_id", boot_id_file},
    {"/proc/sys/kernel/hostname", host_name_file},
    {"/etc/hostname", host_name_file},
    {"/etc/hosts", "/../hosts"},
}};

/// The body of a `host` request.
struct HostRequest {
  /// The reply to `enter` has a HostEntry and then a text, and the host's namespaces as descriptors
  /// if it has any. That to `crash` has a text. A text is a warning for the user.
  enum class Action : std::uint32_t { crash, freeze, resume, boot, enter };
  static constexpr std::uint32_t from_outside = UINT32_MAX;

  Action action{};
  /// By their indexes. With `from`, no partition may lie between the two.
  std::uint32_t host = 0;
  std::uint32_t from = from_outside;
};

/// Each with its null character.
struct HostEntry {
  std::array<char, 16> address{};
  std::array<char, 37> boot_id{};
};

}  // namespace softhca::control
