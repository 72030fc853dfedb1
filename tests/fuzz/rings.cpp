// A consumer that scribbles over its rings, records and doorbells between honest posts. Its QPs may
// fail, and another consumer of the adapter must notice nothing.
// Sources: the daemon
#include "adapter/regions.hpp"
#include "base/big_endian.hpp"
#include "embedded/states.hpp"
#include "fuzz/fuzz.hpp"
#include "fuzz/script.hpp"
#include "softhca/softhca.hpp"

namespace softhca {
namespace {

using namespace std::chrono_literals;

constexpr std::uint32_t memory_size = 8192;

/// Two connected QPs, with a domain of their own.
struct Consumer {
  Consumer(const Adapter& adapter, QpType type, bool shared)
      : domain(adapter.create_domain().value()),
        cq(adapter.create_cq().value()),
        memory(domain.allocate(memory_size).value()),
        address(adapter.port(1)->address_of(*adapter.port(1)).value()) {
    const bool dc = type == QpType::dc_initiator;
    if (shared || dc) srq = domain.create_srq({.requests = 8, .segments = 2}).value_or(srq);
    const auto make = [&](QpType asked) {
      return domain.create_qp({.type = asked,
                               .send_cq = cq,
                               .srq = asked == QpType::dc_initiator ? SharedReceiveQueue{} : srq,
                               .capacity = {8, srq ? 0U : 8U, 2, 2}});
    };
    if (!make(type)) type = make(QpType::rc) ? QpType::rc : QpType::srd;
    qps = {make(type).value(), make(is_dc(type) ? QpType::dc_target : type).value()};
    for (const int side : {0, 1}) {
      check(qps[side].make_ready({.address = address,
                                  .destination = qps[1 - side].number(),
                                  .rnr_retry_count = 3,
                                  .responder_depth = 4}));
    }
  }

  void send(Opcode opcode, std::uint32_t length) const {
    (void)qps[0].post_send({.opcode = opcode,
                            .segments = {memory.segment(0, length)},
                            .remote = memory.remote(memory_size / 2),
                            .to = {address, qps[1].number()}});
  }
  void receive() const {
    const ReceiveRequest request{.segments = {memory.segment(memory_size / 2, memory_size / 2)}};
    (void)(srq ? srq.post_receive(request) : qps[1].post_receive(request));
  }

  ProtectionDomain domain;
  CompletionQueue cq;
  Region memory;
  Address address;
  SharedReceiveQueue srq;
  std::array<QueuePair, 2> qps;
};

/// Over the consumer's memory. The embedded API has none, and scribbled WQEs may use or change it.
struct IndirectKey {
  explicit IndirectKey(const Consumer& consumer) {
    adapter::ProtectionDomain& domain = consumer.domain.state().get();
    const Segment all = consumer.memory.segment(0, memory_size);
    const std::array<memory::KeyPart, 2> parts{
        {{all.address + 100, 100, 0, all.key}, {all.address, memory_size, 0, all.key}}};
    key =
        domain.context()
            .create<adapter::IndirectKey>(domain, adapter::IndirectKeyOptions{.capacity = 16,
                                                                              .valid = true,
                                                                              .changeable = true,
                                                                              .access = full_access,
                                                                              .length = memory_size,
                                                                              .parts = parts})
            .value();
  }
  IndirectKey(const IndirectKey&) = delete;
  ~IndirectKey() {
    check(key->context().destroy(*key).map([](auto) {}));
  }

  adapter::IndirectKey* key;
};

/// The driver in this process believes its own memory, so it is shown the honest bytes.
class Scribbler {
 public:
  void scribble(Script& script, memory::AddressRange range) {
    if (range.empty()) return;
    const std::uint64_t at = range.begin + script.take<std::uint16_t>() % range.size();
    write(at, script.bytes(std::min<std::size_t>(1 + script.below(16), range.end - at)));
  }
  /// Chance would never come upon a good key.
  void plant(Script& script, memory::AddressRange range, std::uint32_t key) {
    const std::uint64_t word = script.take<std::uint16_t>() % (range.size() / sizeof key);
    write(range.begin + word * sizeof key, bytes_in(Be32(key)));
  }
  void write(std::uint64_t at, ByteView bytes) {
    honest_.emplace_back(pointer_to(at), Bytes(pointer_to(at), pointer_to(at) + bytes.size()));
    std::ranges::copy(bytes, pointer_to(at));
  }
  void undo() {
    for (; !honest_.empty(); honest_.pop_back()) {
      std::ranges::copy(honest_.back().second, honest_.back().first);
    }
  }

 private:
  std::vector<std::pair<std::byte*, Bytes>> honest_;
};

void misbehave(Script& script, const Fabric& fabric, const Consumer& consumer,
               std::uint32_t indirect_key) {
  engine::Core& core = fabric.state().core();
  adapter::Adapter& adapter = core.adapters().front();
  adapter::QpRecord& sender = consumer.qps[0].state().record();
  const adapter::QpRecord& receiver = consumer.qps[1].state().record();
  adapter::CqRecord& cq = adapter.state().cq(sender.send_cq);
  const std::array rings{
      sender.send_ring, cq.ring,
      consumer.srq ? adapter.state().srq(receiver.srq).ring : receiver.receive_ring};
  constexpr std::array opcodes{Opcode::send, Opcode::write, Opcode::read, Opcode::fetch_and_add,
                               Opcode::write_with_immediate};

  // Honest requests first. They wait behind a send that finds no receive, and are read again.
  for (unsigned count = script.below(4); count != 0; --count) consumer.receive();
  for (unsigned count = script.below(8); count != 0; --count) {
    consumer.send(opcodes[script.below(opcodes.size())], 8 * script.below(256));
  }
  for (unsigned count = script.below(4); count != 0; --count) consumer.receive();

  Scribbler scribbler;
  while (!script.over()) {
    const adapter::Ring& ring = rings[script.below(rings.size())];
    switch (script.below(9)) {
      case 0: core.engine().ring(adapter.state(), sender); break;
      case 1: fabric.advance(1ms); break;
      case 2: core.engine().arm(adapter.state(), cq, Notify::none); break;
      case 3: scribbler.scribble(script, ring.record_range()); break;
      case 4: (void)core.engine().unrung_request(adapter.state(), sender); break;
      case 6: scribbler.plant(script, sender.send_ring.entry_range(), indirect_key); break;
      case 5:
        if (consumer.qps[0].type() == QpType::srd) {
          scribbler.scribble(script, adapter::flights_after(sender.send_ring));
          break;
        }
        [[fallthrough]];
      default: scribbler.scribble(script, ring.entry_range());
    }
  }
  core.engine().ring(adapter.state(), sender);
  fabric.advance(2ms);
  for (const QueuePair& qp : consumer.qps) check(qp.modify({.state = QpState::error}));
  fabric.advance(2ms);
  scribbler.undo();
}

}  // namespace

void fuzz(ByteView input) {
  constexpr std::array models{"mlx4", "qedr", "mthca", "rxe", "mlx5", "efa"};
  constexpr std::array types{QpType::rc, QpType::uc, QpType::ud, QpType::dc_initiator};
  Script script(input);
  const auto fabric =
      Fabric::create({.adapters = {{.model = models[script.below(models.size())]}}}).value();
  const Adapter adapter = fabric.adapters().front();
  const Consumer bystander(adapter, QpType::rc, false);
  const QpType type = types[script.below(types.size())];
  const Consumer scribbling(adapter, type, script.below(2) == 1 && type != QpType::uc);

  const IndirectKey indirect(scribbling);

  // The pages that a provider maps from the device file.
  const adapter::Model& model = fabric.state().core().adapters().front().model();
  if (model.doorbell_bytes() != 0) {
    const auto pages = Mapping::anonymous(model.doorbell_bytes()).value();
    std::ranges::copy(input.first(std::min(input.size(), pages.size())), pages.data());
    model.take_doorbells(pages.data());
  }
  misbehave(script, fabric, scribbling, indirect.key->key());

  require(std::ranges::count(bystander.memory.bytes(), std::byte{}) == memory_size,
          "another domain's memory is untouched");
  bystander.receive();
  bystander.send(Opcode::send, 100);
  for (int count = 0; count < 2; ++count) {
    const auto completion = bystander.cq.poll();
    require(completion && completion->status == Status::success, "another consumer is served");
  }
}

}  // namespace softhca
