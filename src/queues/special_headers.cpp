#include "queues/special_headers.hpp"

#include <algorithm>

namespace softhca::queues {

[[gnu::noinline]] void interpret_headers(const adapter::PortRecord& port, PortNumber number,
                                         transport::SendWqe& wqe) {
  if (wqe.malformed || wqe.opcode == Opcode::no_op) return;
  transport::DatagramTarget& target = wqe.target.datagram;
  if (!target.in_headers) return;
  const auto headers = wire::unpack_datagram(wqe.headers.view(), port.link_layer);
  if (!headers) {
    wqe.malformed = true;
    return;
  }
  target = {.address = {.port = number,
                        .lid = headers->destination_lid,
                        .service_level = headers->service_level,
                        .source_path_bits = port.path_bits_of(raw(headers->source_lid)),
                        .global = headers->global},
            .qp = headers->destination_qp,
            .qkey = headers->qkey,
            .pkey = headers->pkey};
  if (target.address.global) {
    // A GID that has left the table since gets an index beyond it, and the datagram is lost.
    const auto* row = std::ranges::find_if(port.gids, [&](const GidEntry& entry) {
      return entry.gid == headers->source.gid && entry.type == headers->source.type;
    });
    target.address.global->source_gid_index = static_cast<std::uint8_t>(row - port.gids.begin());
  }
  wqe.opcode = headers->immediate ? Opcode::send_with_immediate : Opcode::send;
  wqe.immediate = headers->immediate.value_or(0);
  wqe.solicited = headers->solicited;
}

}  // namespace softhca::queues
