#include "adapter/model.hpp"

namespace softhca::adapter {

[[gnu::noinline]] Model::Fetched Model::fetch_plain(const RingView& ring, std::uint32_t index,
                                                    transport::PlainRequest& plain) const {
  transport::SendRequest request;
  if (!fetch_send(ring, index, QpType::rc, request)) return Fetched::nothing;
  const transport::SegmentList& segments = request.segments;
  const bool writes =
      request.opcode == Opcode::write || request.opcode == Opcode::write_with_immediate;
  if (request.malformed ||
      !(writes || request.opcode == Opcode::send ||
        request.opcode == Opcode::send_with_immediate) ||
      (request.inlined ? segments.length > plain.joined.size() : segments.count != 1)) {
    return Fetched::other;
  }
  if (request.inlined) {
    std::byte* end = plain.joined.data();
    for (const memory::Segment& piece : segments.view()) {
      end = std::copy_n(pointer_to(piece.address), piece.length, end);
    }
    plain.data = {address_of(plain.joined.data()), static_cast<std::uint32_t>(segments.length)};
  } else {
    plain.data = segments.entries[0];
  }
  if (writes) {
    plain.remote_address = request.remote_address;
    plain.rkey = request.rkey;
  }
  plain.opcode = request.opcode;
  plain.signaled = request.signaled;
  plain.solicited = request.solicited;
  plain.inlined = request.inlined;
  plain.span = request.span;
  plain.id = request.id;
  plain.immediate = request.immediate;
  return Fetched::plain;
}

}  // namespace softhca::adapter
