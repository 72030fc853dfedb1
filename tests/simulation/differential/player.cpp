// Carries out each step, lets the network fall idle, and then looks at both sides.
#include "simulation/differential/player.hpp"

#include <algorithm>
#include <cstring>
#include <sstream>
#include <string_view>

#include "simulation/differential/describe.hpp"
#include "simulation/differential/endpoint.hpp"

namespace softhca::differential {
namespace {

using testbed::must;

/// Longer than a chain's round trips, and shorter than an RNR wait.
constexpr Duration before_rnr_retry = std::chrono::microseconds(300);
constexpr Qkey gsi_qkey{0x80010000};

class Player {
 public:
  Player(const Model& model, const Script& script, const Way& way, Network& network,
         Coverage* coverage)
      : model_(model),
        script_(script),
        way_(way),
        network_(network),
        coverage_(coverage),
        ends_{
            {{model, script, way, network.node(0), 0}, {model, script, way, network.node(1), 1}}} {
    for (const Side side : {0, 1}) {
      addresses_[side] =
          must(ends_[side].port.address_of(ends_[peer_of(side)].port, script.gid_index));
      addresses_[side].service_level = script.service_level;
    }
    network.run_until_idle();
    for (const Side side : {0, 1}) static_cast<void>(network.node(side).events());
  }

  Trace play() {
    Trace trace;
    for (const Step& step : script_.steps) {
      std::visit([this](const auto& kind) { run(kind); }, step);
      trace.push_back(out_.str());
      out_.str({});
    }
    return trace;
  }

 private:
  /// A posted WQE, and the memory that is undefined if it fails. Its index is its wr_id.
  struct Posted {
    Opcode opcode;
    const SgList* own = nullptr;
    const Sge* at_peer = nullptr;
  };

  void run(const Post& step) {
    const Side side = step.side;
    const QueuePair& qp = ends_[side].requester;
    const bool late = step.timing == Post::Timing::late_receives;
    const bool in_sqd = step.timing == Post::Timing::in_sqd && qp.query().state == QpState::rts;
    if (!late) post_receives(peer_of(side), step.receives);
    if (in_sqd) note(side, qp.modify({.state = QpState::sqd, .notify_when_drained = true}));
    const std::array before = request_counts(side);
    failed_ = false;
    post_chain(side, step.chain);
    if (late) {
      // SRD's first wait is shorter, and depends on the clock.
      if (script_.type != QpType::srd) network_.run_for(before_rnr_retry);
      post_receives(peer_of(side), step.receives);
    }
    if (in_sqd) {
      observe();
      if (way_.before_post) way_.before_post(network_);
      note(side, qp.modify({.state = QpState::rts}));
    }
    observe();
    // Ports count resends too, and those may differ.
    if (failed_ || (late && is_acknowledged(script_.type))) return;
    const std::array after = request_counts(side);
    out_ << "counters: sent " << after[0] - before[0] << " packets of " << after[1] - before[1]
         << " bytes, received " << after[2] - before[2] << " of " << after[3] - before[3] << '\n';
  }

  void run(const Connect& step) {
    if (step.only_if_broken && in_rts(ends_[0]) && in_rts(ends_[1])) return;
    for (const Endpoint& end : ends_) {
      must(end.requester.modify({.state = QpState::reset}));
      if (two_qps()) must(end.responder.modify({.state = QpState::reset}));
    }
    for (const Side side : {0, 1}) {
      const Endpoint& peer = ends_[peer_of(side)];
      make_ready(side, ends_[side].requester, peer.responder, step);
      if (two_qps()) make_ready(side, ends_[side].responder, peer.requester, step);
    }
    if (step.warm_up) {
      for (const Side side : {0, 1}) {
        post_receives(peer_of(side), warm_up_.receives);
        post_chain(side, warm_up_.chain);
        network_.run_until_idle();
      }
    }
    observe();
  }

  void run(const ModifyQp& step) {
    QpChange change{.state = step.state};
    if (step.access) change.access = with_flush(*step.access);
    note(step.side, ends_[step.side].responder.modify(change));
    observe();
  }

  void run(const ChangeMr& step) { note(step.side, ends_[step.side].change(step)); }

  void run(const Arm& step) {
    const Endpoint& end = ends_[step.side];
    end.send_cq.arm(step.notify);
    end.receive_cq.arm(step.notify);
    if (end.srq) note(step.side, end.srq.set_limit(step.srq_limit));
    observe();
  }

  [[nodiscard]] bool two_qps() const { return script_.has_two_qps(); }
  [[nodiscard]] Qkey qkey() const {
    return script_.type == QpType::gsi ? gsi_qkey : testbed::test_qkey;
  }
  [[nodiscard]] Access with_flush(Access access) const {
    return model_.has(Opcode::flush) && access == remote_access ? access | Access::flush_global
                                                                : access;
  }
  [[nodiscard]] bool in_rts(const Endpoint& end) const {
    return end.requester.query().state == QpState::rts &&
           end.responder.query().state == (is_dc(script_.type) ? QpState::rtr : QpState::rts);
  }

  void make_ready(Side side, const QueuePair& qp, const QueuePair& peer, const Connect& step) {
    using enum Connect::Flaw;
    const Connect::Flaw flaw = side == 1 ? step.flaw : none;
    ReadyOptions options{.address = addresses_[side],
                         .destination = peer.number(),
                         .qkey = qkey(),
                         .access = with_flush(step.access[side]),
                         .mtu = std::min(script_.mtu, ends_[side].port.mtu()),
                         .send_psn = step.psn,
                         .receive_psn = flaw == other_psn ? step.psn - 1000 : step.psn,
                         .retry_count = step.retry_count,
                         .rnr_retry_count = step.rnr_retry_count,
                         .initiator_depth = step.initiator_depth,
                         .responder_depth = step.responder_depth};
    if (flaw == other_mtu) {
      options.mtu = script_.mtu == Mtu::bytes_256 ? Mtu::bytes_512 : Mtu::bytes_256;
    }
    if (flaw != stays_in_init && flaw != stays_in_rtr) return must(qp.make_ready(options));
    must(qp.modify({.state = QpState::init, .access = options.access, .pkey_index = 0, .port = 1}));
    if (flaw == stays_in_init) return;
    QpChange rtr{.state = QpState::rtr,
                 .address = options.address,
                 .mtu = options.mtu,
                 .receive_psn = options.receive_psn,
                 .destination = options.destination};
    if (qp.type() == QpType::rc || qp.type() == QpType::xrc_target) {
      rtr.min_rnr_timer = options.min_rnr_timer;
      rtr.responder_depth = options.responder_depth;
    }
    must(qp.modify(rtr));
  }

  void post_receives(Side side, const std::vector<SgList>& receives) {
    for (const SgList& list : receives) {
      note(side, ends_[side].post_receive({posted_.size(), ends_[side].segments(list)}));
      posted_.push_back({Opcode::send, &list});
    }
  }

  void post_chain(Side side, const std::vector<Request>& chain) {
    std::vector<SendRequest> requests;
    requests.reserve(chain.size());
    for (const Request& request : chain) requests.push_back(prepare(side, request));
    if (way_.before_post) way_.before_post(network_);
    if (const ChainResult posted = ends_[side].requester.post_sends(requests); !posted) {
      out_ << "refusal at " << name_of_side(side) << ": request " << posted.error().index
           << ", errno " << posted.error().reason.error_number() << '\n';
    }
  }

  SendRequest prepare(Side side, const Request& request) {
    using enum Opcode;
    Endpoint& own = ends_[side];
    const Endpoint& peer = ends_[peer_of(side)];
    const Opcode opcode = request.opcode;
    SendRequest made{.id = posted_.size(),
                     .opcode = opcode,
                     .segments = own.segments(request.local),
                     .remote = peer.remote(request.remote),
                     .immediate = request.value,
                     .swap_or_add = request.value * 0x1'0000'0001ULL,
                     .signaled = request.signaled,
                     .solicited = request.solicited,
                     .fenced = request.fenced};
    if (is_datagram(script_.type) || is_dc(script_.type))
      made.to = destination(side, request.misdirected);
    if (script_.type == QpType::xrc_initiator)
      made.srq = Srqn{raw(peer.srq.number()) ^ (request.misdirected ? 0x800 : 0)};
    if (opcode == compare_and_swap && request.compare_matches) {
      std::memcpy(&made.compare, &peer.memory[request.remote.offset], sizeof made.compare);
    }
    if (opcode == flush && request.remote.length != 0) made.flush_length = request.remote.length;
    if (opcode == local_invalidate) made.invalidate = Rkey{own.key(request.remote.key)};
    if (opcode == send_with_invalidate) made.invalidate = made.remote.key;
    if (opcode == bind_window) made.bind = own.binding(request);
    if (opcode == large_send) made.large_send = {testbed::bytes_of_text("a header"), 1000};

    const bool writes = opcode == write || opcode == write_with_immediate;
    posted_.push_back(
        {opcode, fetches(opcode) ? &request.local : nullptr, writes ? &request.remote : nullptr});
    return made;
  }

  [[nodiscard]] Destination destination(Side side, bool wrong_key) const {
    Destination to{addresses_[side], ends_[peer_of(side)].responder.number(),
                   wrong_key ? Qkey{1} : qkey()};
    to.dc_key = wrong_key ? 1 : Endpoint::dc_key;
    if (script_.multicast) {
      to.qp = multicast_qpn;
      to.address.lid = first_multicast_lid;
      to.address.global->destination = Endpoint::group;
    }
    return to;
  }

  /// Packets and bytes that `side` has sent, and that its peer has received. While only `side`
  /// posts, these are its requests, without ACKs and responses.
  [[nodiscard]] std::array<std::uint64_t, 4> request_counts(Side side) const {
    const auto own = ends_[side].port.counters();
    const auto peer = ends_[peer_of(side)].port.counters();
    // Ports count whole words, and each Ethernet header has half a word more.
    const auto bytes = [&](std::uint64_t packets, std::uint64_t words) {
      return 4 * words + (model_.link_layer == LinkLayer::ethernet ? packets % 2 * 2 : 0);
    };
    const std::uint64_t sent = own.at("port_xmit_packets");
    const std::uint64_t received = peer.at("port_rcv_packets");
    return {sent, bytes(sent, own.at("port_xmit_data")), received,
            bytes(received, peer.at("port_rcv_data"))};
  }

  void note(Side side, const Result<>& result) {
    if (result) return;
    out_ << "refusal at " << name_of_side(side) << ": errno " << result.error().error_number()
         << '\n';
  }

  void observe() {
    network_.run_until_idle();
    for (const Side side : {0, 1}) observe_completions(side);
    for (const Side side : {0, 1}) observe_events_and_state(side);
    for (const Side side : {0, 1}) observe_memory(side);
  }

  /// The order between a send queue and a receive queue is left open, even on one CQ.
  void observe_completions(Side side) {
    const Endpoint& end = ends_[side];
    std::vector<Completion> receives;
    for (const CompletionQueue* cq : {&end.send_cq, &end.receive_cq}) {
      while (const std::optional<Completion> completion = cq->poll()) {
        if (completion->is_receive) {
          receives.push_back(*completion);
        } else {
          observe_completion(side, *completion);
        }
      }
    }
    for (const Completion& completion : receives) observe_completion(side, completion);
  }

  void observe_completion(Side side, const Completion& seen) {
    const Endpoint& end = ends_[side];
    const Posted& posted = posted_.at(seen.id);
    out_ << "completion at " << name_of_side(side) << (seen.is_receive ? ": receive " : ": send ")
         << seen.id << ' ' << word_for(seen.status);
    if (seen.qp != (seen.is_receive ? end.responder : end.requester).number())
      out_ << ", wrong QPN";
    if (seen.status == Status::success) {
      out_ << ", " << word_for(seen.opcode) << ", length " << seen.length;
      if (seen.immediate) out_ << ", immediate " << *seen.immediate;
      if (seen.invalidated) {
        out_ << (raw(*seen.invalidated) == end.key(Key::window_two) ? ", invalidated the window"
                                                                    : ", invalidated another key");
      }
      if (seen.is_receive) observe_sender(side, seen.sender);
    } else {
      failed_ = true;
      if (seen.status != Status::flushed) erase_buffers(side, posted);
    }
    out_ << '\n';

    if (coverage_ == nullptr) return;
    (seen.is_receive ? coverage_->receive_statuses : coverage_->send_statuses).insert(seen.status);
    if (seen.status != Status::success) return;
    if (seen.is_receive) coverage_->qp_types.insert(script_.type);
    if (!seen.is_receive) coverage_->opcodes.insert(posted.opcode);
  }

  void observe_sender(Side side, const Sender& sender) {
    const bool from_peer = sender.qp == ends_[peer_of(side)].requester.number();
    out_ << (from_peer ? ", from the peer" : ", not from the peer") << ", LID " << raw(sender.lid)
         << ", SL " << +sender.service_level << ", path bits " << +sender.path_bits
         << ", P_Key index " << sender.pkey_index << (sender.global ? ", GRH" : "");
  }

  /// What a failed WQE has left in its buffers is undefined, and must not spread to later steps.
  void erase_buffers(Side side, const Posted& posted) {
    const auto erase = [&](Side owner, const Sge& sge) {
      const std::uint32_t end = std::min(sge.offset + sge.length, script_.mr_size());
      if (sge.offset < end) std::memset(&ends_[owner].memory[sge.offset], 0xee, end - sge.offset);
    };
    if (posted.at_peer != nullptr) erase(peer_of(side), *posted.at_peer);
    if (posted.own == nullptr) return;
    for (const Sge& sge : *posted.own) erase(side, sge);
  }

  void observe_events_and_state(Side side) {
    Endpoint& end = ends_[side];
    std::vector<Event> events;
    while (const std::optional<Event> event = end.adapter.take_event()) events.push_back(*event);
    // An SRQ's events are in no order with those of its QPs.
    std::stable_partition(events.begin(), events.end(), [](const Event& event) {
      return event.type == EventType::srq_limit_reached;
    });
    for (const Event& event : events) {
      out_ << "event at " << name_of_side(side) << ": " << word_for(event.type)
           << (two_qps() && event.qp == end.responder.number() ? " of the target\n" : "\n");
      if (coverage_ != nullptr) coverage_->events.insert(event.type);
    }
    if (const std::uint32_t count = std::exchange(end.notifications, 0); count != 0) {
      out_ << "event at " << name_of_side(side) << ": " << count << " of its CQs\n";
    }
    out_ << "state at " << name_of_side(side) << ": " << word_for(end.requester.query().state);
    if (two_qps()) out_ << ", target " << word_for(end.responder.query().state);
    out_ << '\n';
  }

  void observe_memory(Side side) {
    const std::span<std::byte> memory = ends_[side].memory;
    const std::string_view all(reinterpret_cast<const char*>(memory.data()), memory.size());
    out_ << "memory at " << name_of_side(side) << ", a hash for each slot:" << std::hex;
    for (std::size_t at = 0; at < all.size(); at += script_.slot_size()) {
      out_ << ' ' << (std::hash<std::string_view>()(all.substr(at, script_.slot_size())) >> 32);
    }
    out_ << std::dec << '\n';
  }

  const Model& model_;
  const Script& script_;
  const Way& way_;
  Network& network_;
  Coverage* coverage_;
  std::array<Endpoint, 2> ends_;
  std::array<Address, 2> addresses_;
  /// Its length suits `request_counts` also as a raw frame.
  const Post warm_up_{.chain = {{.local = {{0, 62}}}},
                      .receives = {{{longest_chain * script_.slot_size(), script_.slot_size()}}}};
  std::vector<Posted> posted_;
  /// Some WQE of this step has not succeeded.
  bool failed_ = false;
  std::ostringstream out_;
};

}  // namespace

Trace play(const Model& model, const Script& script, const Way& way, Network& network,
           Coverage* coverage) {
  return Player(model, script, way, network, coverage).play();
}

}  // namespace softhca::differential
