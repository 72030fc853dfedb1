// Any bytes as a management datagram. What decodes must encode to bytes that decode the same.
// Sources: wire/mad.cpp wire/cm_messages.cpp wire/path_record.cpp
#include "fuzz/fuzz.hpp"
#include "wire/cm_messages.hpp"
#include "wire/path_record.hpp"

namespace softhca {

using namespace wire;

void fuzz(ByteView input) {
  const auto mad = load_prefix<Mad>(input);
  Mad copy = mad;
  set_header(copy, header_of(mad));
  require(header_of(copy).transaction == header_of(mad).transaction, "a header survives");

  if (const auto message = decode_cm(mad)) {
    const Mad encoded = encode(*message);
    const auto again = decode_cm(encoded);
    require(again && encode(*again) == encoded, "a CM message survives");
    if (const auto* request = std::get_if<Req>(&message->body)) {
      (void)decode_ip_cm(request->private_data);
    }
  }
  if (const auto header = decode_ip_cm(input)) {
    require(decode_ip_cm(encode(*header)) == header, "an IP CM header survives");
  }
  const PathRecord path = unpack(load_prefix<PackedPathRecord>(input));
  require(unpack(pack(path)) == path, "a path record survives");
}

}  // namespace softhca
