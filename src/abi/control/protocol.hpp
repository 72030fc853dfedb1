// The messages between the daemon and its clients: the command line and the preload library.
// A connection is a SOCK_SEQPACKET socket that carries one request at a time, and its reply.
#pragma once

#include <cstdint>
#include <vector>

#include "base/bytes.hpp"
#include "base/system.hpp"

namespace softhca::control {

/// Changes whenever a message or the layout of the shared state does.
inline constexpr std::uint32_t protocol_version = 4;

inline constexpr std::size_t max_body_size = 32 * std::size_t{1024};
inline constexpr std::size_t max_descriptors = 4;

/// Where a program finds its fabric: the directory with `socket`, `lease` and the `root` tree.
inline constexpr const char* directory_variable = "SOFTHCA_FABRIC_DIR";
/// "auto" or "copy": whether registered memory may be reached by pointer.
inline constexpr const char* memory_variable = "SOFTHCA_MEMORY";

enum class Request : std::uint32_t {
  // From the command line.
  join,      ///< Keeps the fabric up while `process` lives.
  status,    ///< Reply: a descriptor of a file with the status as JSON.
  down,      ///< Ends the fabric.
  set_port,  ///< Body: PortSwitch.
  inspect,   ///< See explaining.hpp.
  fault,     ///< See faults.hpp.
  // From any process under `run`.
  refresh_counters,  ///< Brings the counter files in sysfs up to date.
  // From a program that has opened a device; see device_file.hpp.
  open_mailbox,  ///< Reply: see mailbox.hpp.
  attach,
  open_file,
  write_file,
  read_file,
  close_file,
  share_file,
  unshare_file,
  add_alarm,
  // From a program's engine, on a second connection. Never deferred.
  find_fabric,
  find_process,
  find_file,
  is_stopped,
  empty_slots,
  signal_channel,
  explain,
  // From any process under `run`.
  open_netlink,         ///< See netlink_opening.hpp.
  open_function_count,  ///< See functions.hpp, here and for the next.
  // From the command line.
  set_functions,
  add_view,  ///< Body: the DeviceSet of `--devices`.
  host,      ///< See hosts.hpp.
  map_pkey,  ///< See functions.hpp.
};

/// An open device file or event channel; unique in the fabric.
enum class FileId : std::uint32_t { none };

struct Header {
  std::uint32_t version = protocol_version;
  Request request{};
  /// In a reply: 0 or an errno. The command line's requests get the explanation as their body.
  std::int32_t error = 0;
  FileId file{};
  /// The file whose descriptor the command names, or the one that the reply creates.
  FileId other_file{};
  /// In a reply: the objects that now hold the command's memory, and that no longer hold theirs.
  std::uint32_t holder = 0;
  std::uint32_t former_holder = 0;
  /// In a request: the first descriptor is a pidfd, whose process's end ends the connection.
  std::uint32_t has_pidfd = 0;
};

struct Message {
  Header header;
  Bytes body;
  std::vector<UniqueFd> descriptors;
};

struct PortSwitch {
  std::array<char, 64> device{};
  std::uint32_t port = 0;
  std::uint32_t up = 0;
};

}  // namespace softhca::control
