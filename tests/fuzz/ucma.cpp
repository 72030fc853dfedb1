// A series of rdma_cm commands, on two channels between which a connection is under way.
// Sources: the daemon
#include "abi/ucma/abi.hpp"
#include "fuzz/client.hpp"
#include "fuzz/script.hpp"

namespace softhca {
namespace {

constexpr std::uint16_t room = 1024;

class Channels {
 public:
  Channels() {
    client_.attach();
    for (control::FileId& file : files_) file = client_.open("rdma_cm");
  }

  /// Gives the response's first word.
  std::uint32_t write(unsigned channel, std::uint32_t code, ByteView fields,
                      std::uint16_t out = room, ByteView appended = {}) {
    const rdma_ucm_cmd_hdr header{code, static_cast<std::uint16_t>(fields.size()), out};
    const control::Message reply =
        client_.write(files_[channel], {bytes_in(header), fields, appended}, files_[1 - channel]);
    if (reply.body.size() <= sizeof(std::uint64_t)) return 0;
    const ByteView response = ByteView(reply.body).subspan(sizeof(std::uint64_t));
    const std::uint32_t id = code == RDMA_USER_CM_CMD_GET_EVENT
                                 ? load_prefix<rdma_ucm_event_resp>(response).id
                                 : load_prefix<std::uint32_t>(response);
    if (std::ranges::find(known, id) == known.end()) known.push_back(id);
    return id;
  }

  void begin_connection(std::uint16_t space) {
    sockaddr_in6 address{};
    store(reinterpret_cast<std::byte*>(&address),
          sockaddr_in{AF_INET, 1, {htonl(INADDR_LOOPBACK)}});
    const rdma_ucm_create_id create{.uid = 1, .response = 1, .ps = space, .qp_type = 2};
    const std::uint32_t server = write(0, RDMA_USER_CM_CMD_CREATE_ID, bytes_in(create));
    write(0, RDMA_USER_CM_CMD_BIND_IP, bytes_in(rdma_ucm_bind_ip{1, address, server}));
    write(0, RDMA_USER_CM_CMD_LISTEN, bytes_in(rdma_ucm_listen{server, 1}));
    const std::uint32_t id = write(1, RDMA_USER_CM_CMD_CREATE_ID, bytes_in(create));
    write(1, RDMA_USER_CM_CMD_RESOLVE_IP, bytes_in(rdma_ucm_resolve_ip{{}, address, id, 1}));
    write(1, RDMA_USER_CM_CMD_RESOLVE_ROUTE, bytes_in(rdma_ucm_resolve_route{id, 1}));
    write(1, RDMA_USER_CM_CMD_CONNECT,
          bytes_in(rdma_ucm_connect{.conn_param = {.qp_num = 100 + id, .valid = 1}, .id = id}));
    write(0, RDMA_USER_CM_CMD_GET_EVENT, bytes_in(rdma_ucm_get_event{1}));
  }

  std::vector<std::uint32_t> known{htonl(INADDR_LOOPBACK), htonl(0xef010203), RDMA_PS_TCP,
                                   RDMA_PS_UDP, RDMA_PS_IB};

 private:
  Client client_;
  std::array<control::FileId, 2> files_{};
};

}  // namespace

void fuzz(ByteView input) {
  Script script(input);
  {
    Channels channels;
    channels.begin_connection(script.below(2) == 0 ? RDMA_PS_TCP : RDMA_PS_UDP);
    while (!script.over()) {
      const unsigned channel = script.below(2);
      const unsigned code = script.below(32);
      const Bytes fields = script.fields(320 - std::size_t{8} * script.below(41), channels.known);
      const auto out = static_cast<std::uint16_t>(room - 4 * script.below(256));
      channels.write(channel, code, fields, out, script.bytes(script.below(256) / 200 * 72UL));
    }
  }
  Client::require_others_served();
}

}  // namespace softhca
