// DEVX: queues that firmware commands make, their events, masked atomics, and refusals.
#include <endian.h>

#include "programs/devx/firmware.hpp"
#include "programs/support/features.hpp"
#include "programs/support/transcript.hpp"

namespace programs::devx {
namespace {

using Words = std::vector<std::uint32_t>;
constexpr std::uint64_t internal_error = 1, bad_opcode = 2, bad_parameter = 3, bad_resource = 5,
                        bad_qp_state = 0x10;

bool has_devx() { return is_model(Device(), "mlx5"); }

/// Starts with `queues` connected to the verbs QP of `peer`.
class DevxTest : public ScenarioTest {
 protected:
  void SetUp() override {
    ScenarioTest::SetUp();
    if (IsSkipped()) return;
    if (!is_model(Device(port), "mlx5")) GTEST_SKIP() << "another model";
    peer.emplace(port, QpShape{}, GetParam().where);
    buffer.emplace(device.emplace(port), 16 * page);
    const QpAddress own = queues.emplace(*device).address();
    queues->connect(peer->run([own](Side& side) {
      side.qp.connect(own);
      return side.qp.address();
    }));
  }

  /// Gives the completion's kind.
  unsigned execute(std::uint8_t opcode, const Words& segments, std::uint8_t modifier = 0) {
    queues->post(opcode, modifier, segments);
    return queues->next_completion().op_own >> 4;
  }

  std::optional<Peer> peer;
  std::optional<Device> device;
  std::optional<Buffer> buffer;
  std::optional<Queues> queues;
};

SCENARIO_SUITE(Devx, DevxTest, .places = both_places);

TEST_P(Devx, QueuesTalkToVerbsAroundTheirRings) {
  for (unsigned round = 1; round <= Queues::entries + 2; ++round) {
    fill(buffer->bytes(0, 5000), round);
    peer->receive(0, 5000);
    ASSERT_EQ(execute(MLX5_OPCODE_SEND, words_of(buffer->segment(0, 5000))), MLX5_CQE_REQ);
    EXPECT_EQ(peer->received().byte_len, 5000U);
    queues->receive(buffer->segment(2 * page, 5000));
    EXPECT_EQ(peer->run([](Side& side) {
      return side.qp.execute({.local = {side.buffer.segment(0, 5000)}});
    }),
              IBV_WC_SUCCESS);
    EXPECT_EQ(be32toh(queues->next_completion().byte_cnt), 5000U);
    EXPECT_TRUE(holds(buffer->bytes(2 * page, 5000), round));
  }
}

TEST_P(Devx, MaskedAtomicsChangeOnlyTheirFields) {
  constexpr std::uint8_t four_bytes = 8, eight_bytes = 9;
  const auto word = [&] { return peer->run([](Side& side) { return side.buffer.word(); }); };
  const auto atomic = [&](std::uint8_t opcode, std::uint8_t size, const Words& operands) {
    const auto result = words_of(buffer->segment(0, size == four_bytes ? 4 : 8));
    EXPECT_EQ(execute(opcode, words_of(peer->remote()) + operands + result, size), MLX5_CQE_REQ);
  };
  peer->run([](Side& side) { side.buffer.word() = 0x1111'2222'00ff'00ff; });
  // No carry leaves bit 7.
  atomic(MLX5_OPCODE_ATOMIC_MASKED_FA, eight_bytes, {0, 0x0001'0001, 0, 0x80});
  EXPECT_EQ(buffer->word(), 0x1111'2222'00ff'00ffU);
  EXPECT_EQ(word(), 0x1111'2222'0100'0000U);
  // Swap, compare, and the mask of each.
  atomic(MLX5_OPCODE_ATOMIC_MASKED_CS, eight_bytes,
         {0, 0xabcd, 0x1111'0000, 0, 0, 0xff, 0xffff'0000, 0});
  EXPECT_EQ(word(), 0x1111'2222'0100'00cdU);
  atomic(MLX5_OPCODE_ATOMIC_MASKED_CS, four_bytes, {7, 0xce, UINT32_MAX, 0xff});
  EXPECT_EQ(word(), 0x1111'2222'0100'00cdU);
  atomic(MLX5_OPCODE_ATOMIC_MASKED_FA, four_bytes, {0xff00'0000, 0, 0, 0});
  EXPECT_EQ(be32toh(static_cast<std::uint32_t>(buffer->word())), 0x0100'00cdU);
  EXPECT_EQ(word(), 0x1111'2222'0000'00cdU);
}

TEST_P(Devx, AnArmedCqTellsItsSubscriber) {
  mlx5dv_devx_event_channel* channel = mlx5dv_devx_create_event_channel(
      device->context(), MLX5DV_DEVX_CREATE_EVENT_CHANNEL_FLAGS_OMIT_EV_DATA);
  ASSERT_NE(channel, nullptr);
  std::uint16_t completion = 0;
  must(mlx5dv_devx_subscribe_devx_event(channel, queues->cq->handle, sizeof completion, &completion,
                                        77));
  ASSERT_EQ(execute(MLX5_OPCODE_NOP, {}), MLX5_CQE_REQ);
  EXPECT_FALSE(readable(channel->fd, moment));
  queues->arm();
  ASSERT_EQ(execute(MLX5_OPCODE_NOP, {}), MLX5_CQE_REQ);
  ASSERT_TRUE(readable(channel->fd));
  std::uint64_t cookie = 0;
  EXPECT_EQ(::read(channel->fd, &cookie, sizeof cookie), 8);
  EXPECT_EQ(cookie, 77U);
  EXPECT_FALSE(readable(channel->fd, moment));
  EXPECT_FALSE(device->has_event());
  mlx5dv_devx_destroy_event_channel(channel);
}

TEST_P(Devx, AWrongKeyEndsInErrorWhichAQuerySees) {
  EXPECT_EQ(execute(MLX5_OPCODE_RDMA_WRITE, words_of(Remote{}) + words_of(buffer->segment(0, 8))),
            MLX5_CQE_REQ_ERR);
  Bits query(0x50b), answer;
  query.set(0x48, 24, queues->qp->number());
  must(mlx5dv_devx_obj_query(queues->qp->handle, &query, 16, &answer, sizeof answer));
  EXPECT_EQ(answer.get(0xc0, 4), 6U);
  mlx5dv_devx_cmd_comp* answers = mlx5dv_devx_create_cmd_comp(device->context());
  ASSERT_NE(answers, nullptr);
  must(mlx5dv_devx_obj_query_async(queues->qp->handle, &query, 16, sizeof answer, 77, answers));
  std::pair<std::uint64_t, Bits> later;
  EXPECT_EQ(::read(answers->fd, &later, sizeof later), static_cast<ssize_t>(sizeof later));
  EXPECT_EQ(later.first, 77U);
  EXPECT_EQ(later.second.bytes, answer.bytes);
  mlx5dv_devx_destroy_cmd_comp(answers);
  EXPECT_EQ(queues->modify(Bits(0x505)), bad_qp_state);
  EXPECT_EQ(queues->modify(Bits(0x50a)), 0U);
}

TEST_P(Devx, WhatIsPostedLeavesBeforeTheQpIsChangedOrDestroyed) {
  for (const bool destroys : {false, true}) {
    queues.reset();
    buffer.reset();
    SetUp();
    fill(buffer->bytes(0, 100), 1);
    queues->post(MLX5_OPCODE_RDMA_WRITE, 0,
                 words_of(peer->remote()) + words_of(buffer->segment(0, 100)), false);
    if (destroys) {
      queues->qp.reset();
    } else {
      EXPECT_EQ(queues->modify(Bits(0x507)), 0U);
    }
    EXPECT_TRUE(peer->holds_only(0, 100, 1));
  }
}

TEST_P(Devx, ARefusedCommandLeavesTheDoorbellRecordThatItNames) {
  queues->receive(buffer->segment(0, 100));
  EXPECT_EQ(Object(*device, queues->qp_command().set(0xc0 + 0x3e8, 24, 12345)).answer.status(),
            bad_resource);
  peer->run([](Side& side) { side.qp.post({.local = {side.buffer.segment(0, 100)}}); });
  EXPECT_EQ(be32toh(queues->next_completion().byte_cnt), 100U);
}

TEST(ADevxCommand, CannotNameAnotherContextsObjects) {
  if (!has_devx()) GTEST_SKIP() << "another model";
  const Device device, other;
  const Queues queues(device), theirs(other);
  const Bits own = queues.qp_command(), foreign = theirs.qp_command();
  // The domain, both CQs and both umems.
  for (const auto& [at, width] : {std::pair{0xc0U + 0x28, 24U},
                                  {0xc0 + 0x3e8, 24},
                                  {0xc0 + 0x4e8, 24},
                                  {0xc0 + 0x720, 32},
                                  {0x840, 32}}) {
    EXPECT_EQ(Object(device, Bits(own).set(at, width, foreign.get(at, width))).answer.status(),
              bad_resource);
  }
  Bits command(0x507), answer;
  command.set(0x48, 24, theirs.qp->number());
  EXPECT_EQ(mlx5dv_devx_obj_modify(queues.qp->handle, &command, 16, &answer, 16), EREMOTEIO);
  EXPECT_EQ(answer.status(), bad_resource);
}

TEST(ADevxCommand, IsRefusedWithTheFirmwaresStatus) {
  if (!has_devx()) GTEST_SKIP() << "another model";
  const Device device;
  const Queues queues(device);
  const auto status_of = [&](const Bits& command) {
    const Object made(device, command);
    EXPECT_EQ(made.error, EREMOTEIO);
    return made.answer.status();
  };
  EXPECT_EQ(status_of(queues.cq_command().set(0x2c0, 32, 12345)), bad_resource);
  // Rings and records that leave their umem.
  EXPECT_EQ(status_of(queues.cq_command().set(0x80 + 0x63, 5, 20)), bad_parameter);
  EXPECT_EQ(status_of(queues.cq_command().set(0x80 + 0x1c0, 64, -8ULL)), bad_parameter);
  EXPECT_EQ(status_of(queues.qp_command().set(0x800, 64, 4 * page - 64)), bad_parameter);
  EXPECT_EQ(status_of(queues.qp_command().set(0xc0 + 0x3e8, 24, 12345)), bad_resource);
  EXPECT_EQ(queues.modify(Bits(0x504)), bad_qp_state);
  EXPECT_EQ(mlx5dv_devx_obj_destroy(queues.cq->handle), EBUSY);
}

MISTAKE_IF(has_devx(), ADevxCommand, ThatIsUnknownIsNamed) {
  const Device device;
  const Object made(device, Bits(wrong ? 0x904 : 0x800));
  EXPECT_EQ(made.answer.status(), wrong ? bad_opcode : 0);
  if (wrong) expect_told({"mlx5dv_devx_obj_create", "CREATE_SQ, opcode 0x904", "EREMOTEIO"});
}

TEST(ADevxCommand, FailsByAFaultOnItsOpcode) {
  if (!has_devx()) GTEST_SKIP() << "another model";
  if (!in_own_fabric({"--adapter", "mlx5", "--fault", "fail=devx,opcode=0x500,nth=2"})) return;
  const Device device;
  const Queues queues(device);
  const Object second(device, queues.qp_command());
  EXPECT_EQ(second.error, EREMOTEIO);
  EXPECT_EQ(second.answer.status(), internal_error);
}

TEST(ADevxContext, IsRefusedByAnAdapterWithDevxOff) {
  if (!has_devx()) GTEST_SKIP() << "another model";
  if (!in_own_fabric({"--adapter", "mlx5,devx=off"})) return;
  Pair pair;
  mlx5dv_context_attr wanted{.flags = MLX5DV_CONTEXT_FLAGS_DEVX};
  EXPECT_EQ(mlx5dv_open_device(pair.a.device.context()->device, &wanted), nullptr);
  EXPECT_EQ(Object(pair.a.device, Bits(0x800)).error, EOPNOTSUPP);
  expect_delivery(pair.a, pair.b, 1);
}

}  // namespace
}  // namespace programs::devx
