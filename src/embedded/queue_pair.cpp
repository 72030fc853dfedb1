// Queue pairs: creating, modifying and posting.
#include "embedded/addresses.hpp"
#include "embedded/states.hpp"
#include "engine/destroying.hpp"
#include "transport/burst.hpp"

namespace softhca {
namespace embedded {

Diagnosis diagnosis_of(const adapter::QpRecord& qp) {
  return {.send_failure = qp.sending.state.last_failure,
          .receive_failure = qp.receiving.records.failure,
          .last_drop = qp.sending.last_drop,
          .last_refusal = qp.receiving.records.last_refusal};
}

void PairState::give_back(adapter::Hold hold) const {
  if (!hold.from_srq) return;
  const auto found = device.adapter.srqs.find(Srqn{hold.srq});
  if (found == device.adapter.srqs.end() || &found->second->context() != &*device.context) return;
  reinterpret_cast<SrqState*>(pointer_to(found->second->user_handle))
      ->queue->give_back(hold.position);
}

Result<> PairState::release() {
  if (object == nullptr || !device.context) return Resource::release();
  if (queues) engine::pass_through_error(device.runtime.core(), device.adapter, core());
  const adapter::Hold hold =
      core().handles.size() == 1 ? record().receiving.hold.load() : adapter::Hold{};
  SOFTHCA_TRY(Resource::release());
  give_back(hold);
  return {};
}

namespace {

Result<std::optional<std::uint32_t>> reserved_index(PairState& qp, const QpOptions& options) {
  SOFTHCA_LET(range, qp.use(options.numbers));
  if (range == nullptr) return std::nullopt;
  if (is_special(options.type) || options.network_interface) {
    return refuse(reasons::InvalidValue{Quantity::qp_number, raw(options.numbers.first())});
  }
  SOFTHCA_TRY(at_most(Quantity::qp_number, options.number_offset, range->count - 1));
  return range->first + options.number_offset;
}

Result<> check_options(const adapter::Limits& limits, const QpOptions& options) {
  const QpType type = options.type;
  if (!limits.has(type)) return refuse(reasons::Unsupported{Quantity::qp_type, raw(type)});
  // A target belongs to an XRC domain, and an initiator receives nothing.
  const bool initiator = type == QpType::xrc_initiator || type == QpType::dc_initiator;
  if (type == QpType::xrc_target || (initiator && options.srq)) {
    return refuse(reasons::InvalidValue{Quantity::qp_type, raw(type)});
  }
  if ((options.large_send || options.block_own_multicast) && type != QpType::ud) {
    return refuse(reasons::InvalidValue{Quantity::qp_flags, raw(type)});
  }
  if (!options.send_cq) return refuse(reasons::NoSuchObject{ObjectKind::completion_queue, 0});
  return {};
}

/// The modifies from RESET to RTS, each with what the type requires. A DC target ends at RTR.
std::vector<QpChange> steps_to_rts(QpType type, const ReadyOptions& options) {
  QpChange init{.state = QpState::init};
  QpChange rtr{.state = QpState::rtr};
  QpChange rts{.state = QpState::rts};
  if (!is_special(type)) init.port = options.address.port;
  if (type != QpType::raw_packet) {
    init.pkey_index = options.pkey_index;
    rts.send_psn = options.send_psn;
  }
  if (is_datagram(type)) init.qkey = options.qkey;
  if (is_connected(type)) {
    if (type != QpType::dc_initiator) init.access = options.access;
    rtr.address = options.address;
    rtr.mtu = options.mtu;
  }
  if (type == QpType::dc_target) {
    rtr.min_rnr_timer = options.min_rnr_timer;
    return {init, rtr};
  }
  if (is_connected(type) && !is_dc(type)) {
    rtr.destination = options.destination;
    rtr.receive_psn = options.receive_psn;
  }
  if (type == QpType::srd) rts.rnr_retry_count = options.rnr_retry_count;
  if (is_reliable(type)) rts.timeout = options.timeout;
  if (type == QpType::rc || type == QpType::xrc_target) {
    rtr.responder_depth = options.responder_depth;
    rtr.min_rnr_timer = options.min_rnr_timer;
  }
  if (is_reliable(type) && type != QpType::xrc_target) {
    rts.retry_count = options.retry_count;
    rts.rnr_retry_count = options.rnr_retry_count;
    rts.initiator_depth = options.initiator_depth;
  }
  return {init, rtr, rts};
}

Result<> write_send(PairState& qp, const SendRequest& request) {
  SOFTHCA_TRY(qp.device.admit(fabric::Verb::post_send, qp.core().number()));
  adapter::Adapter& adapter = qp.device.adapter;
  const adapter::QpRecord& record = qp.record();
  const QpType type = record.connection.parameters.type;
  SOFTHCA_TRY(qp.get().check_alive());
  const Opcode last = adapter.limits().placement ? Opcode::flush : Opcode::no_op;
  SOFTHCA_TRY(at_most(Quantity::opcode, raw(request.opcode), raw(last)));
  if (!qp.queues || type == QpType::dc_target)
    return refuse(reasons::OpcodeNotAllowed{request.opcode, type});
  if (const QpState state = record.connection.state.load(); state < QpState::rts) {
    return refuse(reasons::WrongCurrentState{QpState::rts, state});
  }
  SOFTHCA_TRY(at_most(Quantity::send_segments, request.segments.size(),
                      qp.queues->layout().granted.send_segments));
  if ((is_datagram(type) && request.opcode != Opcode::no_op) ||
      (is_dc(type) && !transport::traits(request.opcode).local())) {
    SOFTHCA_TRY(adapter.check(request.to.address));
  }
  if (adapter.state().closed_network) {
    SendRequest named = request;
    SOFTHCA_LET(handle, qp.domain->handle_for(request.to.address));
    named.to.address.lid = handle;
    return qp.queues->post_send(named, nullptr);
  }
  if (!is_special(type)) return qp.queues->post_send(request, nullptr);
  SOFTHCA_LET(headers, build_headers(adapter, record, request, qp.psn));
  SOFTHCA_TRY(qp.queues->post_send(request, &headers));
  qp.psn += 1;
  return {};
}

Result<> write_receive(PairState& qp, const ReceiveRequest& request) {
  SOFTHCA_TRY(qp.device.admit(fabric::Verb::post_recv, qp.core().number()));
  SOFTHCA_TRY(qp.get().check_alive());
  const QpCapacity granted = qp.queues ? qp.queues->layout().granted : QpCapacity{};
  SOFTHCA_TRY(at_most(Quantity::receive_requests, 1, granted.receive_requests));
  if (qp.record().connection.state.load() == QpState::reset) {
    return refuse(reasons::WrongCurrentState{QpState::init, QpState::reset});
  }
  SOFTHCA_TRY(
      at_most(Quantity::receive_segments, request.segments.size(), granted.receive_segments));
  return qp.queues->post_receive(request);
}

}  // namespace
}  // namespace embedded

Result<QueuePair> ProtectionDomain::create_qp(const QpOptions& options) const {
  SOFTHCA_TRY(state().device.admit(fabric::Verb::create_qp));
  embedded::Device& device = state().device;
  SOFTHCA_TRY(embedded::check_options(device.adapter.limits(), options));
  const auto qp = device.runtime.make<embedded::PairState>(device);
  const CompletionQueue& for_receives = options.receive_cq ? options.receive_cq : options.send_cq;
  SOFTHCA_LET(domain, qp->use(*this));
  SOFTHCA_LET(send_cq, qp->use(options.send_cq));
  SOFTHCA_LET(receive_cq,
              qp->use(options.type == QpType::xrc_initiator ? CompletionQueue{} : for_receives));
  SOFTHCA_LET(srq, qp->use(options.srq));
  SOFTHCA_LET(index, embedded::reserved_index(*qp, options));
  QpCapacity capacity = options.capacity;
  if (srq != nullptr && capacity == QpOptions{}.capacity) capacity.receive_requests = 0;
  SOFTHCA_LET(queues, device.driver->make_qp(
                          {.shape = {options.type, capacity, srq != nullptr},
                           .large_send = options.large_send,
                           .ethernet = device.adapter.ports().front().ethernet(),
                           .send_cq = send_cq->queue.get(),
                           .receive_cq = receive_cq != nullptr ? receive_cq->queue.get() : nullptr,
                           .srq = srq != nullptr ? srq->queue.get() : nullptr}));
  qp->domain = domain;
  qp->queues = std::move(queues);
  adapter::QpLayout layout = qp->queues->layout();
  layout.access_key = options.dc_key;
  SOFTHCA_TRY(qp->create<adapter::QueuePair>(
      adapter::QpOptions{.type = options.type,
                         .domain = object_of(domain),
                         .send_cq = object_of(send_cq),
                         .receive_cq = object_of(receive_cq),
                         .srq = object_of(srq),
                         .layout = layout,
                         .signal_all = options.signal_all,
                         .block_own_multicast = options.block_own_multicast,
                         .port = is_special(options.type) ? options.port : PortNumber{0},
                         .network_interface = options.network_interface,
                         .reserved_index = index}));
  qp->queues->start(qp->core().identity());
  return QueuePair(qp);
}

Result<QueuePair> XrcDomain::create_target() const {
  SOFTHCA_TRY(state().device.admit(fabric::Verb::create_qp));
  const auto qp = state().device.runtime.make<embedded::PairState>(state().device);
  SOFTHCA_LET(domain, qp->use(*this));
  SOFTHCA_TRY(qp->create<adapter::QueuePair>(
      adapter::QpOptions{.type = QpType::xrc_target, .xrc_domain = object_of(domain)}));
  return QueuePair(qp);
}

Result<QueuePair> XrcDomain::open_target(Qpn number) const {
  SOFTHCA_TRY(state().device.admit(fabric::Verb::open_qp));
  const auto qp = state().device.runtime.make<embedded::PairState>(state().device);
  SOFTHCA_LET(domain, qp->use(*this));
  SOFTHCA_TRY(qp->create<adapter::QueuePair>(domain->get(), number));
  return QueuePair(qp);
}

Qpn QueuePair::number() const { return state().core().number(); }
QpType QueuePair::type() const { return state().core().type(); }
QpCapacity QueuePair::capacity() const { return query().capacity; }
QpAttributes QueuePair::query() const { return state().core().query(); }
Diagnosis QueuePair::diagnose() const { return embedded::diagnosis_of(state().record()); }

Result<> QueuePair::modify(const QpChange& change) const {
  SOFTHCA_TRY(state().device.admit(fabric::Verb::modify_qp, number()));
  embedded::PairState& qp = state();
  const adapter::Hold hold = qp.record().receiving.hold.load();
  SOFTHCA_TRY(qp.get().modify(change));
  if (change.send_psn) qp.psn = *change.send_psn;
  if (change.state == QpState::reset) {
    if (qp.queues) qp.queues->reset();
    qp.give_back(hold);
  }
  // It may have requests to send, to drain or to flush, and events.
  engine::Engine& engine = qp.device.runtime.core().engine();
  if (change.state >= QpState::rts) engine.ring(qp.device.adapter.state(), qp.record());
  engine.delegate(qp.device.adapter.state(), qp.record());
  return {};
}

Result<> QueuePair::make_ready(const ReadyOptions& options) const {
  if (const QpState now = state().record().connection.state.load(); now != QpState::reset) {
    return refuse(reasons::WrongCurrentState{QpState::reset, now});
  }
  // An SRD QP serves reads and writes only for the peers that its domain knows.
  if (type() == QpType::srd && options.address.global) {
    SOFTHCA_TRY(state().domain->handle_for(options.address));
  }
  for (const QpChange& step : embedded::steps_to_rts(type(), options)) {
    if (const Result<> taken = modify(step); !taken) {
      static_cast<void>(modify({.state = QpState::reset}));
      return taken;
    }
  }
  return {};
}

Result<> QueuePair::post_send(const SendRequest& request) const {
  return embedded::reason_of(post_sends({&request, 1}));
}

ChainResult QueuePair::post_sends(std::span<const SendRequest> requests) const {
  embedded::PairState& qp = state();
  const ChainResult result = embedded::post_each(
      requests, [&](const SendRequest& request) { return embedded::write_send(qp, request); });
  if (result || result.error().index != 0) {
    qp.device.runtime.core().engine().ring(qp.device.adapter.state(), qp.record());
  }
  return result;
}

Result<> QueuePair::post_receive(const ReceiveRequest& request) const {
  return embedded::reason_of(post_receives({&request, 1}));
}

ChainResult QueuePair::post_receives(std::span<const ReceiveRequest> requests) const {
  embedded::PairState& qp = state();
  const ChainResult result = embedded::post_each(requests, [&](const ReceiveRequest& request) {
    return embedded::write_receive(qp, request);
  });
  qp.device.runtime.core().engine().receives_posted(qp.device.adapter.state(), qp.record());
  return result;
}

Result<Destination> QueuePair::sender_of(const Completion& completion,
                                         std::span<const std::byte> buffer) const {
  if (!is_datagram(type())) return refuse(reasons::InvalidValue{Quantity::qp_type, raw(type())});
  if (!completion.is_receive || completion.status != Status::success || completion.qp != number()) {
    return refuse(reasons::NoReceive{});
  }
  SOFTHCA_LET(port, state().device.adapter.port(state().record().port()));
  return embedded::reply_to(*port, completion.sender, buffer);
}

Result<> QueuePair::attach(const Gid& group, Lid lid) const {
  SOFTHCA_TRY(state().device.admit(fabric::Verb::attach_mcast, number()));
  return state().get().attach(group, lid);
}

Result<> QueuePair::detach(const Gid& group) const {
  SOFTHCA_TRY(state().device.admit(fabric::Verb::detach_mcast, number()));
  return state().get().detach(group);
}

Result<Flow> QueuePair::steer(const FlowRule& rule) const {
  SOFTHCA_TRY(state().device.admit(fabric::Verb::create_flow, number()));
  const auto flow = state().device.runtime.make<embedded::FlowState>(state().device);
  SOFTHCA_LET(qp, flow->use(*this));
  SOFTHCA_TRY(flow->create<adapter::Flow>(qp->get(), rule));
  return Flow(flow);
}

}  // namespace softhca
