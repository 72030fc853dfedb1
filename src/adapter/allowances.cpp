#include "adapter/allowances.hpp"

#include <link.h>

#include <array>
#include <cerrno>
#include <string_view>

namespace softhca::adapter {
namespace {

struct Grant {
  /// The start of a library's file name, or of the program's.
  std::string_view library;
  Allowance allowance;
};

constexpr std::array grants{
    // From ConnectX-4 on, that field names a RoCE datagram's network header. UCX 1.13 expects this
    // of every adapter, and otherwise drops IPv4 datagrams for a wrong destination GID.
    Grant{"libuct_ib.so", Allowance::header_type_in_sl},
    // UCX posts receives that reach into their neighbour's header, further than any message does.
    Grant{"libuct_ib.so", Allowance::overlapping_receives},
    // From 1.16 on, its fence after a write is such a read. It makes the key for that only with
    // DEVX, and a release build leaves out the check whether it has one. Hardware refuses the read.
    Grant{"libuct_ib.so", Allowance::keyless_fence},
    // It passes a full queue on as FI_EAGAIN, and its users post until they get that.
    Grant{"libfabric.so", Allowance::fills_receive_queues},
    // It migrates a guest that goes on running, and later writes the pages again that have changed.
    Grant{"qemu-", Allowance::changes_written_memory},
};

int add_grants_of(dl_phdr_info* library, std::size_t /*size*/, void* found) {
  std::string_view name = library->dlpi_name;
  if (name.empty()) name = program_invocation_name;
  name.remove_prefix(name.rfind('/') + 1);
  for (const Grant& grant : grants) {
    if (name.starts_with(grant.library)) {
      static_cast<Allowances*>(found)->bits |= static_cast<std::uint8_t>(grant.allowance);
    }
  }
  return 0;
}

}  // namespace

Allowances allowances_of_this_process() {
  Allowances found{.known = true};
  ::dl_iterate_phdr(add_grants_of, &found);
  return found;
}

}  // namespace softhca::adapter
