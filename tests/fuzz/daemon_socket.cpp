// A series of packets on the daemon's socket, from a client that may or may not have attached.
// Sources: the daemon
#include <sys/socket.h>

#include "abi/control/socket.hpp"
#include "fuzz/client.hpp"
#include "fuzz/script.hpp"

namespace softhca {
namespace {

Result<control::Message> through_a_socket(ByteView packet) {
  std::array<int, 2> ends{};
  require(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends.data()) == 0, "a socket");
  const UniqueFd sending(ends[0]);
  const UniqueFd receiving(ends[1]);
  ::send(sending.get(), packet.data(), packet.size(), 0);
  return control::receive(receiving.get());
}

Bytes packet_from(Script& script, std::span<const std::uint32_t> known) {
  const unsigned request = script.below(32);
  const auto file = [&] { return control::FileId{known[script.below(known.size())]}; };
  Bytes packet = to_bytes(
      control::Header{.request = control::Request{request}, .file = file(), .other_file = file()});
  if (request == 31) packet.resize(script.below(packet.size()));
  const Bytes fields = script.fields(std::size_t{4} * script.below(128), known);
  const ByteView rest = script.bytes(script.below(256));
  packet.insert(packet.end(), fields.begin(), fields.end());
  packet.insert(packet.end(), rest.begin(), rest.end());
  return packet;
}

}  // namespace

void fuzz(ByteView input) {
  Script script(input);
  {
    Client client;
    std::vector<std::uint32_t> known{0};
    if (script.below(4) != 3) {
      known.push_back(raw(client.attach()));
      for (const char* node : {"uverbs0", "rdma_cm"}) known.push_back(raw(client.open(node)));
    }
    while (!script.over()) {
      auto request = through_a_socket(packet_from(script, known));
      // The event loop answers these itself.
      if (!request || request->header.version != control::protocol_version) continue;
      for (unsigned count = script.below(4); count != 0; --count) {
        request->descriptors.push_back(make_shared_file("stray", script.below(256)).value());
      }
      const control::Message reply = client.call(std::move(*request));
      require(reply.body.size() <= control::max_body_size, "the reply can be sent");
      if (reply.header.other_file != control::FileId::none) {
        known.push_back(raw(reply.header.other_file));
      }
      known.resize(std::min<std::size_t>(known.size(), 256));
    }
  }
  Client::require_others_served();
}

}  // namespace softhca
