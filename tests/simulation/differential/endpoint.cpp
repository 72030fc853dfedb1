// Creates a side's objects, and turns a script's keys and offsets into real ones.
#include "simulation/differential/endpoint.hpp"

#include <cstring>

namespace softhca::differential {

using testbed::must;

namespace {

/// Small, so that the rings wrap round.
constexpr std::uint32_t queue_depth = 15;

void fill_with_noise(std::span<std::byte> memory, std::size_t start) {
  static const std::string noise = testbed::pattern(1U << 20);
  std::memcpy(memory.data(), noise.data() + start % (noise.size() - memory.size()), memory.size());
}

}  // namespace

Endpoint::Endpoint(const Model& model, const Script& script, const Way& way,
                   const testbed::Node& node, Side side)
    : adapter(node.adapter),
      port(node.port(1)),
      memory(node.memory.bytes().first(script.mr_size() + script.slot_size())),
      script_(script),
      way_(way),
      offered_(model.has(Opcode::fetch_and_add) ? Access{UINT16_MAX}
                                                : Access{UINT16_MAX ^ raw(Access::remote_atomic)}),
      pd_(must(adapter.create_domain())) {
  fill_with_noise(memory, script.seed + side * 50'021);
  bases_.fill(reinterpret_cast<std::uintptr_t>(memory.data()));
  const Access flush = model.has(Opcode::flush) ? Access::flush_global : Access::none;
  register_mr(Key::full, pd_, full_access | flush);
  register_mr(Key::changing, pd_, full_access);
  register_mr(Key::read_only, pd_, Access::remote_read | Access::bind_window);
  register_mr(Key::local_only, pd_, Access::local_write);
  register_mr(Key::other_pd, node.domain, full_access);
  for (const Key invalid :
       {Key::deregistered, Key::unknown, Key::window_one, Key::window_two, Key::stale_window}) {
    keys_[raw(invalid)] = key(Key::full) ^ 0x55;
  }
  if (model.has(Opcode::bind_window)) {
    windows_ = {must(pd_.create_window(WindowType::one)), must(pd_.create_window(WindowType::two))};
  }
  create_queues(model);
}

void Endpoint::register_mr(Key which, const ProtectionDomain& pd, Access access) {
  const Region mr = must(pd.register_memory(memory.first(script_.mr_size()), access & offered_));
  if (way_.after_registration) way_.after_registration(mr);
  mrs_[raw(which)] = mr;
  keys_[raw(which)] = raw(mr.rkey());
}

void Endpoint::create_queues(const Model& model) {
  const auto create_cq = [&] {
    const CompletionQueue cq = must(adapter.create_cq({.entries = 127}));
    cq.on_notification([this] { ++notifications; });
    return cq;
  };
  send_cq = create_cq();
  receive_cq = script_.one_cq ? send_cq : create_cq();
  QpOptions options{.type = script_.type,
                    .send_cq = send_cq,
                    .receive_cq = receive_cq,
                    .capacity = {queue_depth, queue_depth, script_.sges, script_.receive_sges()},
                    .signal_all = script_.signal_all,
                    .port = 1,
                    .large_send = script_.type == QpType::ud && model.has(Opcode::large_send)};
  if (script_.type == QpType::xrc_initiator) {
    const XrcDomain xrcd = must(adapter.create_xrc_domain());
    srq = must(pd_.create_srq({queue_depth, script_.sges, xrcd, receive_cq}));
    requester = must(pd_.create_qp(options));
    responder = must(xrcd.create_target());
    return;
  }
  if (is_dc(script_.type)) {
    requester = must(pd_.create_qp(options));
    options.type = QpType::dc_target;
    options.dc_key = dc_key;
  }
  if (script_.srq) {
    options.srq = srq = must(pd_.create_srq({queue_depth, script_.sges}));
    options.capacity.receive_requests = 0;
  }
  responder = must(pd_.create_qp(options));
  if (!requester) requester = responder;
  if (script_.multicast) must(responder.attach(group));
  if (script_.type == QpType::raw_packet) {
    flow_ = must(responder.steer({.kind = FlowKind::all_default, .port = 1}));
  }
}

std::vector<Segment> Endpoint::segments(const SgList& list) const {
  std::vector<Segment> all;
  all.reserve(list.size());
  for (const Sge& sge : list) {
    all.push_back({bases_[raw(Key::full)] + sge.offset, sge.length, Lkey{key(sge.key)}});
  }
  return all;
}

RemotePlace Endpoint::remote(const Sge& range) const {
  return {RemoteAddress{bases_[raw(range.key)] + range.offset}, Rkey{key(range.key)}};
}

WindowBinding Endpoint::binding(const Request& bind) {
  const bool type_two = bind.window == WindowType::two;
  const Window& window = windows_[type_two ? 1 : 0];
  if (!window) return {};
  const WindowBinding made = window.binding(mrs_[raw(bind.remote.key)], bind.remote.offset,
                                            bind.remote.length, bind.window_access);
  const Key which = type_two ? Key::window_two : Key::window_one;
  if (type_two) keys_[raw(Key::stale_window)] = key(which);
  keys_[raw(which)] = raw(made.key);
  bases_[raw(which)] = allows(made.access, Access::zero_based) ? 0 : bases_[raw(Key::full)];
  return made;
}

Result<> Endpoint::change(const ChangeMr& step) {
  if (!step.replace) return mrs_[raw(Key::changing)].reregister({.access = step.access & offered_});
  keys_[raw(Key::deregistered)] = key(Key::changing);
  register_mr(Key::changing, pd_, step.access);
  return {};
}

Result<> Endpoint::post_receive(const ReceiveRequest& request) const {
  return srq ? srq.post_receive(request) : responder.post_receive(request);
}

}  // namespace softhca::differential
