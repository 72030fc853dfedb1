// A series of uverbs commands, some of which name what earlier ones have made.
// Sources: the daemon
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

}  // namespace

void fuzz(ByteView input) {
  Script script(input);
  {
    Client client;
    client.attach();
    const control::FileId file =
        client.open("uverbs" + std::to_string(script.below(fuzzed_models.size())));
    std::vector<std::uint32_t> known{0x10000, UINT32_MAX};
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
