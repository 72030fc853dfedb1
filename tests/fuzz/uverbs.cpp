// A series of uverbs commands, some of which name what earlier ones have made.
// Sources: the daemon
#include <infiniband/verbs.h>

#include "fuzz/client.hpp"
#include "fuzz/script.hpp"

namespace softhca {
namespace {

Bytes command_from(Script& script, std::span<const std::uint32_t> known) {
  constexpr unsigned commands = 64;
  const unsigned choice = script.below(2 * commands + 8);
  if (choice >= 2 * commands) {
    const ByteView raw_bytes = script.bytes(script.below(256));
    return {raw_bytes.begin(), raw_bytes.end()};
  }
  const auto words = static_cast<std::uint16_t>(24 - script.below(25));
  const auto out_words = static_cast<std::uint16_t>(64 - script.below(65));
  Bytes command;
  if (choice < commands) {
    command = to_bytes(ib_uverbs_cmd_hdr{choice, static_cast<__u16>(2 * words + 2), out_words});
  } else {
    const auto own_words = static_cast<std::uint16_t>(script.below(words + 1));
    command = to_bytes(ib_uverbs_cmd_hdr{choice % commands | IB_USER_VERBS_CMD_FLAG_EXTENDED,
                                         static_cast<__u16>(words - own_words), out_words});
    const Bytes sizes = to_bytes(ib_uverbs_ex_cmd_hdr{1, own_words, 8});
    command.insert(command.end(), sizes.begin(), sizes.end());
  }
  const Bytes fields = script.fields(std::size_t{8} * words, known);
  command.insert(command.end(), fields.begin(), fields.end());
  return command;
}

/// Chance would hardly ever make a QP, or take one to RTS, so most series start with these. Gives
/// the handles. The provider's part is mlx4's, which rxe does without.
std::vector<std::uint32_t> make_objects(Client& client, control::FileId file, unsigned steps) {
  const uverbs::CommandPrefix prefix{.queue_address = 1U << 28};
  const std::array<std::uint64_t, 3> rings{1U << 26, 1U << 27, 6 << 8 | 6};
  const auto command = [&]<class Fields>(std::uint32_t code, const Fields& fields) {
    const ib_uverbs_cmd_hdr header{code, (sizeof header + sizeof fields + sizeof rings) / 4, 64};
    return client
        .write(file, {bytes_in(prefix), bytes_in(header), bytes_in(fields), bytes_in(rings)})
        .header.holder;
  };
  command(IB_USER_VERBS_CMD_GET_CONTEXT, ib_uverbs_get_context{1});
  const auto domain = command(IB_USER_VERBS_CMD_ALLOC_PD, ib_uverbs_alloc_pd{1});
  const auto cq = command(IB_USER_VERBS_CMD_CREATE_CQ, ib_uverbs_create_cq{1, 1, 15, 0, -1});
  const auto srq = command(IB_USER_VERBS_CMD_CREATE_SRQ, ib_uverbs_create_srq{1, 1, domain, 7, 1});
  const auto qp =
      command(IB_USER_VERBS_CMD_CREATE_QP,
              ib_uverbs_create_qp{1, 1, domain, cq, cq, 0, 4, 4, 1, 1, 0, 0, IBV_QPT_UD});
  constexpr std::array<std::uint32_t, 3> masks{
      IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, IBV_QP_STATE,
      IBV_QP_STATE | IBV_QP_SQ_PSN};
  for (unsigned step = 0; step < steps; ++step) {
    command(IB_USER_VERBS_CMD_MODIFY_QP,
            ib_uverbs_modify_qp{.qp_handle = qp,
                                .attr_mask = masks.at(step),
                                .qp_state = static_cast<__u8>(IBV_QPS_INIT + step),
                                .port_num = 1});
  }
  const auto connected =
      command(IB_USER_VERBS_CMD_CREATE_QP,
              ib_uverbs_create_qp{1, 1, domain, cq, cq, 0, 4, 4, 1, 1, 0, 0, IBV_QPT_RC});
  const auto region =
      command(IB_USER_VERBS_CMD_REG_MR, ib_uverbs_reg_mr{1, 1U << 20, 8192, 1U << 20, domain, 1});
  return {domain, cq, srq, qp, connected, region};
}

}  // namespace

void fuzz(ByteView input) {
  Script script(input);
  {
    Client client;
    client.attach();
    const control::FileId file =
        client.open("uverbs" + std::to_string(script.below(fuzzed_models.size())));
    std::vector<std::uint32_t> known{0x10000, UINT32_MAX};
    if (const unsigned steps = script.below(5); steps < 4) {
      std::ranges::copy(make_objects(client, file, steps), std::back_inserter(known));
    }
    control::FileId channel{};
    uverbs::CommandPrefix prefix{.doorbell_pages = 1U << 24, .queue_address = 1U << 28};
    while (!script.over()) {
      if (script.below(16) == 15) {
        prefix = load_prefix<uverbs::CommandPrefix>(script.fields(sizeof prefix, known));
      }
      const control::Message reply =
          client.write(file, {bytes_in(prefix), command_from(script, known)}, channel);
      if (reply.header.holder != 0) known.push_back(reply.header.holder);
      if (reply.header.other_file != control::FileId::none) channel = reply.header.other_file;
    }
  }
  Client::require_others_served();
}

}  // namespace softhca
