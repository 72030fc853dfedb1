// Writing send queue entries.
#include <algorithm>

#include "base/result.hpp"
#include "model/mlx4/driver.hpp"
#include "transport/burst.hpp"
#include "wire/formats.hpp"

namespace softhca::model::mlx4 {
namespace {

constexpr std::uint32_t large_send_room = 128;
/// The hardware's widest atomic segment, the one with masks.
constexpr std::uint32_t atomic_room = 2 * sizeof(AtomicSegment);
/// The longest headers, in two inline pieces.
constexpr auto header_room =
    static_cast<std::uint32_t>(in_whole_units(wire::max_datagram_headers + 2 * sizeof(Be32)));

/// Fills one entry. What does not fit is only counted.
class Writer {
 public:
  explicit Writer(std::span<std::byte> entry) : entry_(entry) {}

  [[nodiscard]] std::size_t size() const { return size_; }

  template <class Part>
  void put(const Part& part) {
    put_bytes(bytes_in(part));
  }
  void put_bytes(ByteView bytes) {
    if (size_ + bytes.size() <= entry_.size()) std::ranges::copy(bytes, entry_.begin() + size_);
    size_ += bytes.size();
  }
  void finish_unit() {
    constexpr std::array<std::byte, unit> zeros{};
    put_bytes({zeros.data(), in_whole_units(size_) - size_});
  }
  /// In pieces that each stay inside a cache line.
  void put_inline(ByteView bytes) {
    while (!bytes.empty()) {
      const std::size_t length =
          std::min(bytes.size(), cache_line - size_ % cache_line - sizeof(Be32));
      put(Be32(DataSegment::inlined | static_cast<std::uint32_t>(length)));
      put_bytes(bytes.first(length));
      finish_unit();
      bytes = bytes.subspan(length);
    }
  }

 private:
  std::span<std::byte> entry_;
  std::size_t size_ = sizeof(ControlSegment);
};

BindSegment bind_segment(const WindowBinding& bind) {
  return {.access = bit_if(allows(bind.access, Access::remote_read), BindSegment::remote_read) |
                    bit_if(allows(bind.access, Access::remote_write), BindSegment::remote_write) |
                    bit_if(allows(bind.access, Access::remote_atomic), BindSegment::remote_atomic),
          .flags = bit_if(bind.type == WindowType::two, BindSegment::type_two) |
                   bit_if(allows(bind.access, Access::zero_based), BindSegment::zero_based),
          .rkey = raw(bind.key),
          .lkey = raw(bind.region),
          .address = bind.address,
          .length = bind.length};
}

void put_datagram(Writer& writer, const SendRequest& request) {
  constexpr std::uint8_t rate_offset = 5;
  DatagramSegment segment = datagram_segment(request.to);
  if (const std::uint8_t rate = supported_rate(request.to.address.static_rate))
    segment.static_rate = rate + rate_offset;
  writer.put(segment);
  if (request.opcode != Opcode::large_send) return;
  const auto& [header, segment_size] = request.large_send;
  writer.put(LargeSendSegment{segment_size, static_cast<std::uint16_t>(header.size())});
  writer.put_bytes(header);
  writer.finish_unit();
}

void put_connected(Writer& writer, const SendRequest& request) {
  const RemoteSegment remote{raw(request.remote.address), raw(request.remote.key)};
  switch (request.opcode) {
    case Opcode::write:
    case Opcode::write_with_immediate:
    case Opcode::read: writer.put(remote); break;
    case Opcode::compare_and_swap:
    case Opcode::fetch_and_add:
      writer.put(remote);
      writer.put(AtomicSegment{request.swap_or_add, request.compare});
      break;
    case Opcode::bind_window: writer.put(bind_segment(request.bind)); break;
    case Opcode::local_invalidate:
      writer.put(InvalidateSegment{.key = raw(request.invalidate)});
      break;
    default: break;
  }
}

/// Only a reliable QP's entries have room for a list after an atomic. On others the adapter refuses
/// the opcode, whatever follows it.
bool has_data(QpType type, Opcode opcode) {
  return !transport::traits(opcode).local() && (is_reliable(type) || !transport::is_atomic(opcode));
}

Result<> put_data(Writer& writer, std::span<const Segment> segments) {
  for (const Segment& segment : segments) {
    // The length's top bit has another meaning, and to the hardware 0 means 2 GiB.
    if (segment.length >= DataSegment::inlined) {
      return refuse(reasons::BadMessageLength{segment.length, DataSegment::inlined - 1});
    }
    if (segment.length != 0) {
      writer.put(DataSegment{segment.length, raw(segment.key), segment.address});
    }
  }
  return {};
}

ControlSegment control_segment(QpType type, const SendRequest& request) {
  const Opcode opcode = request.opcode;
  const bool ordered = opcode == Opcode::bind_window || opcode == Opcode::local_invalidate;
  std::uint32_t immediate = 0;
  if (opcode == Opcode::send_with_invalidate) immediate = raw(request.invalidate);
  if (opcode == Opcode::send_with_immediate || opcode == Opcode::write_with_immediate) {
    immediate = request.immediate;
  }
  return {.owner_and_opcode = send_opcodes[raw(opcode)],
          .fence_and_size = request.fenced ? ControlSegment::fence : std::uint8_t{0},
          .flags = bit_if(request.signaled, ControlSegment::signaled) |
                   bit_if(request.solicited, ControlSegment::solicited) |
                   bit_if(ordered, ControlSegment::strong_order) |
                   (type == QpType::xrc_initiator ? raw(request.srq) << 8 : 0),
          .immediate = immediate};
}

/// The headers say the rest.
ControlSegment special_control_segment(const SendRequest& request,
                                       const wire::DatagramHeaders& headers) {
  return {.owner_and_opcode = send_opcodes[raw(request.opcode)],
          .flags = bit_if(request.signaled, ControlSegment::signaled) |
                   bit_if(headers.virtual_lane == wire::Lrh::management_lane,
                          ControlSegment::management_lane) |
                   bit_if(headers.source_lid == permissive_lid, ControlSegment::permissive_source) |
                   std::uint32_t{headers.service_level} << ControlSegment::level_shift,
          .immediate = std::uint32_t{raw(headers.destination_lid)} << 16};
}

}  // namespace

std::uint32_t fixed_segments_of(QpType type, bool large_send) {
  constexpr std::uint32_t control = sizeof(ControlSegment);
  if (is_special(type)) return control + header_room + unit;
  if (type == QpType::ud) {
    return control + std::uint32_t{sizeof(DatagramSegment)} + (large_send ? large_send_room : 0);
  }
  if (!is_connected(type)) return control;
  return control + std::uint32_t{sizeof(RemoteSegment)} + (is_reliable(type) ? atomic_room : 0);
}

Result<std::uint32_t> build_send_entry(std::span<std::byte> entry, QpType type,
                                       const SendRequest& request,
                                       const adapter::BuiltHeaders* headers) {
  Writer writer(entry);
  if (headers != nullptr) {
    writer.put_inline(headers->packed.view());
  } else if (type == QpType::ud) {
    put_datagram(writer, request);
  } else if (is_connected(type)) {
    put_connected(writer, request);
  }
  if (has_data(type, request.opcode)) SOFTHCA_TRY(put_data(writer, request.segments));
  if (headers != nullptr) writer.put_inline(std::array<std::byte, wire::icrc_size>{});
  SOFTHCA_TRY(at_most(Quantity::send_stride, writer.size(), entry.size()));

  ControlSegment control = headers != nullptr ? special_control_segment(request, headers->fields)
                                              : control_segment(type, request);
  control.fence_and_size |= static_cast<std::uint8_t>(writer.size() / unit);
  store(entry.data(), control);
  return static_cast<std::uint32_t>(writer.size());
}

}  // namespace softhca::model::mlx4
