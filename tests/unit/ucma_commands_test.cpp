// The rdma_cm device's commands that today's librdmacm never writes: old forms, and bad ones.
#include <gtest/gtest.h>

#include "abi/ucma/commands.hpp"
#include "abi/ucma/prefetched_answers.hpp"
#include "simulation/lossy_network.hpp"

namespace softhca::ucma::ucma_commands_test {
namespace {

using cm::IdEventType;

class QuietChannel : public Channel {
  void event_queued() override {}
  void events_removed() override {}
};

sockaddr_in6 ipv4_address(std::uint32_t host, std::uint16_t port) {
  return load_prefix<sockaddr_in6>(bytes_in(sockaddr_in{AF_INET, htons(port), {htonl(host)}}));
}

class UcmaCommands : public testing::Test {
 protected:
  void TearDown() override {
    device.close(channel);
    EXPECT_EQ(device.cm().ids().size(), 0);
  }

  Result<Response> write(std::uint32_t command, ByteView body, std::uint16_t room = 0) {
    Bytes bytes =
        to_bytes(rdma_ucm_cmd_hdr{command, static_cast<std::uint16_t>(body.size()), room});
    bytes.insert(bytes.end(), body.begin(), body.end());
    return execute(device, channel, bytes, nullptr);
  }
  int error_of(std::uint32_t command, const auto& body, std::uint16_t room = 0) {
    const auto outcome = write(command, bytes_in(body), room);
    return outcome ? 0 : outcome.error().error_number();
  }
  template <class Answer>
  Answer ask(std::uint32_t command, const auto& body) {
    return load_prefix<Answer>(write(command, bytes_in(body), sizeof(Answer)).value().bytes);
  }
  std::uint32_t create(std::uint16_t space) {
    return ask<std::uint32_t>(RDMA_USER_CM_CMD_CREATE_ID,
                              rdma_ucm_create_id{.uid = 7, .ps = space});
  }
  rdma_ucm_event_resp next_event() {
    network.run(device.cm(), {});
    return ask<rdma_ucm_event_resp>(RDMA_USER_CM_CMD_GET_EVENT, rdma_ucm_get_event{});
  }
  std::uint32_t events_reported(std::uint32_t command, std::uint32_t id) {
    return ask<std::uint32_t>(command, rdma_ucm_destroy_id{.id = id});
  }

  cm::LossyNetwork network{{LinkLayer::ethernet}};
  Device device{network, network.host, 1};
  QuietChannel channel;
};

TEST_F(UcmaCommands, TheOldIpFormsConnectAndARequestCountsAgainstItsListener) {
  const std::uint32_t listener = create(RDMA_PS_TCP);
  const std::uint32_t client = create(RDMA_PS_TCP);
  const sockaddr_in6 address = ipv4_address(0xc0000201, 80);
  ASSERT_EQ(error_of(RDMA_USER_CM_CMD_BIND_IP, rdma_ucm_bind_ip{0, address, listener}), 0);
  ASSERT_EQ(error_of(RDMA_USER_CM_CMD_LISTEN, rdma_ucm_listen{listener}), 0);
  ASSERT_EQ(error_of(RDMA_USER_CM_CMD_RESOLVE_IP, rdma_ucm_resolve_ip{{}, address, client}), 0);
  ASSERT_EQ(error_of(RDMA_USER_CM_CMD_RESOLVE_ROUTE, rdma_ucm_resolve_route{client, 1}), 0);
  const rdma_ucm_connect connect{.conn_param = {.qp_num = 9, .valid = 1}, .id = client};
  ASSERT_TRUE(
      write(RDMA_USER_CM_CMD_CONNECT, bytes_in(connect).first(offsetof(rdma_ucm_connect, ece))));
  EXPECT_EQ(next_event().event, raw(IdEventType::address_resolved));
  EXPECT_EQ(next_event().event, raw(IdEventType::route_resolved));
  const rdma_ucm_event_resp request = next_event();
  EXPECT_EQ(request.event, raw(IdEventType::connect_request));
  EXPECT_EQ(request.param.conn.qp_num, 9);

  const auto route = ask<rdma_ucm_query_route_resp>(RDMA_USER_CM_CMD_QUERY_ROUTE,
                                                    rdma_ucm_query{.id = request.id});
  EXPECT_EQ(to_bytes(route.src_addr), to_bytes(address));
  EXPECT_EQ(route.num_paths, 1);
  EXPECT_EQ(to_bytes(route.ib_route[0].dgid), to_bytes(cm::ipv4(192, 0, 2, 1)));
  EXPECT_EQ(events_reported(RDMA_USER_CM_CMD_DESTROY_ID, request.id), 0);
  EXPECT_EQ(events_reported(RDMA_USER_CM_CMD_DESTROY_ID, listener), 1);
  EXPECT_EQ(events_reported(RDMA_USER_CM_CMD_DESTROY_ID, client), 2);
}

TEST_F(UcmaCommands, EachAnswerThatComesWithAnEventIsTheOneThatAskingGives) {
  const auto next_id_with_answers = [&](std::size_t expected) {
    network.run(device.cm(), {});
    const Response event =
        write(RDMA_USER_CM_CMD_GET_EVENT, bytes_in(rdma_ucm_get_event{}), 1024).value();
    const std::uint32_t id = load_prefix<rdma_ucm_event_resp>(event.bytes).id;
    std::size_t found = 0;
    for (const std::uint32_t command : {RDMA_USER_CM_CMD_QUERY, RDMA_USER_CM_CMD_INIT_QP_ATTR}) {
      for (std::uint32_t detail = 0; detail <= raw(QpState::error); ++detail) {
        const auto answer = find_answer(event.prefetched, {command, id, detail});
        if (!answer) continue;
        ++found;
        const Response asked =
            write(command, bytes_in(rdma_ucm_query{0, id, detail}), 1024).value();
        EXPECT_EQ(Bytes(answer->begin(), answer->end()), asked.bytes) << command << ' ' << detail;
        EXPECT_FALSE(find_answer(event.prefetched, {command, id + 1, detail}));
      }
    }
    EXPECT_EQ(found, expected);
    return id;
  };
  const std::uint32_t listener = create(RDMA_PS_TCP);
  const std::uint32_t client = create(RDMA_PS_TCP);
  const sockaddr_in6 address = ipv4_address(0xc0000201, 80);
  const rdma_ucm_conn_param offer{.qp_num = 9, .valid = 1};
  ASSERT_EQ(error_of(RDMA_USER_CM_CMD_BIND_IP, rdma_ucm_bind_ip{0, address, listener}), 0);
  ASSERT_EQ(error_of(RDMA_USER_CM_CMD_LISTEN, rdma_ucm_listen{listener}), 0);
  ASSERT_EQ(error_of(RDMA_USER_CM_CMD_RESOLVE_IP, rdma_ucm_resolve_ip{{}, address, client}), 0);
  next_id_with_answers(3);
  ASSERT_EQ(error_of(RDMA_USER_CM_CMD_RESOLVE_ROUTE, rdma_ucm_resolve_route{client, 1}), 0);
  next_id_with_answers(3);
  ASSERT_EQ(error_of(RDMA_USER_CM_CMD_CONNECT, rdma_ucm_connect{offer, client}), 0);
  const std::uint32_t request = next_id_with_answers(3);
  ASSERT_EQ(error_of(RDMA_USER_CM_CMD_ACCEPT, rdma_ucm_accept{8, offer, request}), 0);
  EXPECT_EQ(next_id_with_answers(3), client);
  ASSERT_EQ(error_of(RDMA_USER_CM_CMD_ACCEPT, rdma_ucm_accept{.id = client}), 0);
  EXPECT_EQ(next_id_with_answers(0), request);
}

TEST_F(UcmaCommands, AJoinCountsAgainstTheMembershipAndTheId) {
  const std::uint32_t id = create(RDMA_PS_UDP);
  ASSERT_EQ(
      error_of(RDMA_USER_CM_CMD_BIND_IP, rdma_ucm_bind_ip{0, ipv4_address(0xc0000201, 0), id}), 0);
  const rdma_ucm_join_ip_mcast join{.uid = 8, .addr = ipv4_address(0xef000001, 0), .id = id};
  const auto read = ask<std::uint32_t>(RDMA_USER_CM_CMD_JOIN_IP_MCAST, join);
  const auto unread = ask<std::uint32_t>(RDMA_USER_CM_CMD_JOIN_IP_MCAST, join);
  EXPECT_EQ(next_event().uid, 8);
  EXPECT_EQ(events_reported(RDMA_USER_CM_CMD_LEAVE_MCAST, read), 1);
  EXPECT_EQ(events_reported(RDMA_USER_CM_CMD_LEAVE_MCAST, unread), 0);
  EXPECT_EQ(channel.events_queued(), 0);
  EXPECT_EQ(events_reported(RDMA_USER_CM_CMD_DESTROY_ID, id), 1);
}

TEST_F(UcmaCommands, AProgramsOwnEventComesBackWithItsArgument) {
  const std::uint32_t id = create(RDMA_PS_TCP);
  EXPECT_EQ(error_of(write_event_command, WriteEventCommand{.id = id, .event = 9}), EINVAL);
  ASSERT_EQ(error_of(write_event_command, WriteEventCommand{id, 0, user_event, 3, 1ULL << 40}), 0);
  const rdma_ucm_event_resp event = next_event();
  EXPECT_EQ(event.event, user_event);
  EXPECT_EQ(event.status, 3);
  EXPECT_EQ(load_prefix<std::uint64_t>(bytes_in(event.param)), 1ULL << 40);
}

TEST_F(UcmaCommands, BadCommandsGetLinuxsErrors) {
  const std::uint32_t id = create(RDMA_PS_TCP);
  QuietChannel other;
  const auto foreign = device.create(other, 1, cm::PortSpace::tcp, QpType::rc).value();
  EXPECT_EQ(error_of(99, id), EINVAL);
  EXPECT_EQ(error_of(RDMA_USER_CM_CMD_GET_OPTION, id), ENOSYS);
  EXPECT_EQ(error_of(RDMA_USER_CM_CMD_CONNECT, id), EINVAL);
  EXPECT_EQ(error_of(RDMA_USER_CM_CMD_CREATE_ID, rdma_ucm_create_id{.ps = 1}, 4), EINVAL);
  EXPECT_EQ(error_of(RDMA_USER_CM_CMD_DESTROY_ID, rdma_ucm_destroy_id{.id = id}, 3), ENOSPC);
  EXPECT_EQ(error_of(RDMA_USER_CM_CMD_DISCONNECT, id + 2), ENOENT);
  EXPECT_EQ(error_of(RDMA_USER_CM_CMD_LISTEN, rdma_ucm_listen{raw(foreign->id->handle)}), EINVAL);
  EXPECT_EQ(error_of(RDMA_USER_CM_CMD_BIND_IP, rdma_ucm_bind_ip{0, {AF_IB}, id}), EINVAL);
  EXPECT_EQ(error_of(RDMA_USER_CM_CMD_MIGRATE_ID, rdma_ucm_migrate_id{.id = id}, 4), EINVAL);
  EXPECT_EQ(error_of(RDMA_USER_CM_CMD_GET_EVENT, rdma_ucm_get_event{}, 336), EAGAIN);
  EXPECT_FALSE(execute(device, channel, bytes_in(id), nullptr));
  device.close(other);
}

}  // namespace
}  // namespace softhca::ucma::ucma_commands_test
