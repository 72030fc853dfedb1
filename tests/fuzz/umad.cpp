// Any calls on two umad files, of two adapters on a switch, with either kind of subnet manager.
// Sources: the daemon
#include "abi/umad/file.hpp"
#include "base/big_endian.hpp"
#include "embedded/runtime.hpp"
#include "fuzz/fuzz.hpp"

namespace softhca {
namespace {

using umad::Operation;

class Rig {
 public:
  explicit Rig(SubnetManager manager)
      : fabric_(Fabric::create({.adapters = {2, {"mlx4", {LinkLayer::infiniband}}},
                                .topology = {.subnet_manager = manager}})
                    .value()) {
    for (std::size_t index = 0; index < files_.size(); ++index) {
      files_[index].emplace(services_, adapter::PortAddress::of_adapter(index, 1),
                            control::Readiness::create().value());
      // Agents 0, 1 and 2: on QP0, on QP1, and one that serves a vendor class with RMPP.
      for (const ib_user_mad_reg_req2& agent : {ib_user_mad_reg_req2{.qpn = 0},
                                                {.qpn = 1, .rmpp_version = 1},
                                                {0, 1, 0x30, 1, 0, 0, {~0ULL, ~0ULL}, 1, 1}}) {
        call(index, Operation::register_agent2, bytes_in(agent), sizeof agent);
      }
    }
  }

  void call(std::size_t file, Operation operation, ByteView bytes, std::size_t size) {
    control::Message request, reply;
    require(umad::put(request, umad::Call{operation, static_cast<std::uint32_t>(size)}, bytes)
                .has_value(),
            "a call can be sent");
    require(files_.at(file)->write(request, reply).has_value(), "a call has an outcome");
    const auto out = umad::bytes_of<umad::Outcome>(reply);
    require(out && (operation != Operation::read || out->size() <= size), "a read fits its buffer");
  }

  void pass(Duration time) {
    fabric_.advance(time);
    for (int turn = 0; turn < 8 && services_.step(fabric_.now()) <= fabric_.now(); ++turn) {
      fabric_.run_until_idle();
    }
  }

 private:
  Fabric fabric_;
  std::unique_ptr<mad::MadLayer> mads_ = mad::MadLayer::open(fabric_).value();
  subnet::SubnetServices services_{fabric_.state().core(), *mads_};
  std::array<std::optional<umad::File>, 2> files_;
};

/// Random bytes would hardly ever be a MAD that reaches an agent, so this mends the start of one.
Bytes addressed(ByteView noise, std::uint8_t choice) {
  using wire::MadClass;
  constexpr std::array classes{MadClass::directed, MadClass::lid_routed, MadClass::performance,
                               MadClass::administration, MadClass{0x30}};
  const MadClass kind = classes.at(choice % classes.size());
  const std::uint32_t agent = wire::is_smp(kind) ? 0 : kind == MadClass{0x30} ? 2 : 1;
  Bytes written = to_bytes(ib_user_mad_hdr{.id = agent,
                                           .timeout_ms = choice % 2U,
                                           .qpn = to_big_endian(std::min(agent, 1U)),
                                           .qkey = to_big_endian(raw(wire::gsi_qkey)),
                                           .lid = to_big_endian<std::uint16_t>(choice / 8 % 4)});
  const std::array<std::uint8_t, 3> start{
      1, raw(kind), kind == MadClass::administration ? std::uint8_t{2} : std::uint8_t{1}};
  for (const ByteView part : {bytes_in(start), noise})
    written.insert(written.end(), part.begin(), part.end());
  written.resize(std::max(written.size(), sizeof(ib_user_mad_hdr) + wire::mad_size));
  return written;
}

}  // namespace

void fuzz(ByteView input) {
  struct Step {
    std::uint8_t what, choice, words;
  };
  // A fabric takes far longer to build than a call does, so short inputs get none.
  if (input.size() < 2 * sizeof(Step)) return;
  Rig rig(input[0] == std::byte{0} ? SubnetManager::none : SubnetManager::builtin);
  for (input = input.subspan(1); input.size() >= sizeof(Step);) {
    const auto step = load_prefix<Step>(input);
    input = input.subspan(sizeof step);
    const ByteView bytes = input.first(std::min<std::size_t>(input.size(), step.words * 4));
    input = input.subspan(bytes.size());
    const auto operation = static_cast<Operation>(step.what / 2 % 16);
    if (operation == Operation::read) {
      rig.call(step.what % 2, operation, {}, step.choice * std::size_t{4});
    } else if (operation < Operation::read) {
      rig.call(step.what % 2, operation, bytes, bytes.size());
    } else {
      const Bytes written = addressed(bytes, step.choice);
      rig.call(step.what % 2, Operation::write, written, written.size());
    }
    rig.pass(std::chrono::seconds(step.what / 32));
  }
}

}  // namespace softhca
