// One table of the headers that each opcode has, and one list of their fields.
#include "wire/packet.hpp"

#include <utility>

#include "wire/formats.hpp"

namespace softhca::wire {
namespace {

/// In the order in which they follow the BTH.
enum Part : std::uint16_t {
  bth = 1 << 0,
  rdeth = 1 << 1,
  deth = 1 << 2,
  xrceth = 1 << 3,
  feth = 1 << 4,
  reth = 1 << 5,
  atomic_eth = 1 << 6,
  aeth = 1 << 7,
  atomic_ack_eth = 1 << 8,
  immediate = 1 << 9,
  written_word = 1 << 10,
  payload = 1 << 11,
};

constexpr std::array<std::uint32_t, 11> part_sizes{bth_size,
                                                   rdeth_size,
                                                   deth_size,
                                                   xrceth_size,
                                                   feth_size,
                                                   reth_size,
                                                   atomic_eth_size,
                                                   aeth_size,
                                                   atomic_ack_eth_size,
                                                   immediate_size,
                                                   sizeof(std::uint64_t)};

constexpr unsigned parts_of(Operation operation) {
  using enum Operation;
  switch (operation) {
    case send_first:
    case send_middle:
    case send_last:
    case send_only:
    case write_middle:
    case write_last:
    case read_response_middle: return bth | payload;
    case send_last_with_immediate:
    case send_only_with_immediate:
    case send_last_with_invalidate:
    case send_only_with_invalidate:
    case write_last_with_immediate: return bth | immediate | payload;
    case write_first:
    case write_only: return bth | reth | payload;
    case write_only_with_immediate: return bth | reth | immediate | payload;
    case read_request: return bth | reth;
    case read_response_first:
    case read_response_last:
    case read_response_only: return bth | aeth | payload;
    case acknowledge: return bth | aeth;
    case atomic_acknowledge: return bth | aeth | atomic_ack_eth;
    case compare_and_swap:
    case fetch_and_add: return bth | atomic_eth;
    case masked_compare_and_swap:
    case masked_fetch_and_add: return bth | atomic_eth | payload;
    case flush: return bth | feth | reth;
    case atomic_write: return bth | reth | written_word;
  }
  return 0;
}

constexpr unsigned parts_of(Service service, Operation operation) {
  const unsigned parts = parts_of(operation);
  switch (service) {
    case Service::rc: return parts;
    case Service::uc: return operation < Operation::read_request ? parts : 0;
    case Service::rd:
      if (operation > Operation::acknowledge) return 0;
      return parts | rdeth | (is_response(operation) ? 0U : unsigned{deth});
    case Service::ud:
      return operation == Operation::send_only || operation == Operation::send_only_with_immediate
                 ? parts | deth
                 : 0;
    case Service::xrc: return parts == 0 || is_response(operation) ? parts : parts | xrceth;
  }
  return 0;
}

constexpr std::uint8_t operation_mask = 0x1f;
constexpr Service service_in(unsigned opcode) { return Service(opcode & ~operation_mask); }
constexpr Operation operation_in(unsigned opcode) { return Operation(opcode & operation_mask); }

/// All zero for an opcode that does not exist.
struct Layout {
  std::uint16_t parts;
  std::uint16_t headers_size;
};

constexpr auto layouts = [] {
  std::array<Layout, 256> table{};
  for (unsigned opcode = 0; opcode < table.size(); ++opcode) {
    const unsigned parts = parts_of(service_in(opcode), operation_in(opcode));
    std::uint32_t size = 0;
    for (std::size_t i = 0; i < part_sizes.size(); ++i) size += (parts >> i & 1) * part_sizes[i];
    table[opcode] = {static_cast<std::uint16_t>(parts), static_cast<std::uint16_t>(size)};
  }
  return table;
}();
static_assert(std::ranges::max(layouts, {}, &Layout::headers_size).headers_size ==
              max_transport_headers);

constexpr std::uint32_t low_24_bits = 0xffffff;
constexpr std::uint32_t flush_bits = 0x3f;
constexpr unsigned congestion_shift = 30;

struct Writer {
  std::byte* at;

  template <class Plain>
  void plain(const Plain& value) {
    store(std::exchange(at, at + sizeof value), value);
  }
  void word(auto value, std::uint32_t mask = UINT32_MAX) {
    plain(Be32(static_cast<std::uint32_t>(value) & mask));
  }
  void long_word(auto value) { plain(Be64(static_cast<std::uint64_t>(value))); }
  void byte_and_rest(std::uint8_t top, std::uint32_t rest) {
    word(std::uint32_t{top} << 24 | (rest & low_24_bits));
  }
};

struct Reader {
  const std::byte* at;

  template <class Plain>
  Plain take() {
    return load<Plain>(std::exchange(at, at + sizeof(Plain)));
  }
  void plain(std::uint64_t& value) { value = take<std::uint64_t>(); }
  template <class Number>
  void word(Number& value, std::uint32_t mask = UINT32_MAX) {
    value = static_cast<Number>(take<Be32>().get() & mask);
  }
  template <class Number>
  void long_word(Number& value) {
    value = static_cast<Number>(take<Be64>().get());
  }
  void byte_and_rest(std::uint8_t& top, std::uint32_t& rest) {
    top = std::to_integer<std::uint8_t>(*at);
    word(rest, low_24_bits);
  }
};

void extended_headers(auto io, unsigned parts, auto& packet) {
  if (parts == (bth | payload)) return;
  if (parts == (bth | aeth)) return io.byte_and_rest(packet.syndrome, packet.message_count);
  if (std::uint32_t context = 0; (parts & rdeth) != 0) io.word(context);
  if ((parts & deth) != 0) {
    io.word(packet.qkey);
    io.word(packet.source_qp, low_24_bits);
  }
  if ((parts & xrceth) != 0) io.word(packet.srq, low_24_bits);
  if ((parts & feth) != 0) io.word(packet.flush, flush_bits);
  if ((parts & (reth | atomic_eth)) != 0) {
    io.long_word(packet.address);
    io.word(packet.rkey);
  }
  if ((parts & reth) != 0) io.word(packet.length);
  if ((parts & atomic_eth) != 0) {
    io.long_word(packet.swap_or_add);
    io.long_word(packet.compare);
  }
  if ((parts & aeth) != 0) io.byte_and_rest(packet.syndrome, packet.message_count);
  if ((parts & atomic_ack_eth) != 0) io.long_word(packet.original);
  if ((parts & immediate) != 0) io.word(packet.immediate);
  if ((parts & written_word) != 0) io.plain(packet.swap_or_add);
}

}  // namespace

bool exists(Service service, Operation operation) { return parts_of(service, operation) != 0; }

std::uint32_t headers_size(const Packet& packet) { return layouts[packet.opcode()].headers_size; }

std::uint32_t encode_headers(const Packet& packet, std::byte* to) {
  const std::uint32_t pad = padded(packet.payload_size) - packet.payload_size;
  store(to, Bth{.opcode = packet.opcode(),
                .flags = static_cast<std::uint8_t>((packet.solicited ? Bth::solicited : 0) |
                                                   (packet.migrated ? Bth::migrated : 0) |
                                                   pad << Bth::pad_shift),
                .pkey = raw(packet.pkey),
                .destination_qp = std::uint32_t{packet.congestion} << congestion_shift |
                                  (raw(packet.destination_qp) & low_24_bits),
                .psn = (packet.wants_ack ? Bth::wants_ack : 0) | packet.psn.value()});
  const Layout layout = layouts[packet.opcode()];
  extended_headers(Writer{to + bth_size}, layout.parts, packet);
  return layout.headers_size;
}

Decoded<Packet> decode_packet(ByteView bytes) {
  Packet packet;
  return decode_packet(bytes, packet).map([&] { return packet; });
}

Decoded<void> decode_packet(ByteView bytes, Packet& packet) {
  if (bytes.size() < bth_size + icrc_size) return tl::unexpected(Defect::truncated);
  const auto header = load<Bth>(bytes.data());
  if ((header.flags & Bth::version_mask) != 0) return tl::unexpected(Defect::bad_version);
  const Layout layout = layouts[header.opcode];
  if (layout.parts == 0 || (layout.parts & rdeth) != 0)
    return tl::unexpected(Defect::unknown_opcode);
  const std::uint32_t pad = header.flags >> Bth::pad_shift & 3;
  if (bytes.size() < layout.headers_size + pad + icrc_size) {
    return tl::unexpected(Defect::truncated);
  }
  const std::size_t padded_size = bytes.size() - layout.headers_size - icrc_size;
  if (padded_size % 4 != 0 ||
      padded_size > ((layout.parts & payload) != 0 ? max_payload_size : 0)) {
    return tl::unexpected(Defect::bad_length);
  }
  const std::uint32_t destination = header.destination_qp.get();
  packet = {};
  packet.service = service_in(header.opcode);
  packet.operation = operation_in(header.opcode);
  packet.solicited = (header.flags & Bth::solicited) != 0;
  packet.migrated = (header.flags & Bth::migrated) != 0;
  packet.wants_ack = (header.psn.get() & Bth::wants_ack) != 0;
  packet.congestion = static_cast<std::uint8_t>(destination >> congestion_shift);
  packet.pkey = Pkey{header.pkey.get()};
  packet.destination_qp = Qpn{destination & low_24_bits};
  packet.psn = Psn(header.psn.get());
  packet.payload_size = static_cast<std::uint32_t>(padded_size - pad);
  extended_headers(Reader{bytes.data() + bth_size}, layout.parts, packet);
  return {};
}

std::string_view name_of(Defect defect) {
  switch (defect) {
    case Defect::truncated: return "truncated";
    case Defect::foreign: return "another protocol";
    case Defect::bad_length: return "bad length";
    case Defect::bad_version: return "unknown version";
    case Defect::unknown_opcode: return "unknown opcode";
    case Defect::bad_icrc: return "bad ICRC";
  }
  return {};
}

}  // namespace softhca::wire
