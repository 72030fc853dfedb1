// What a request may do wrong. Each finding is something that fails on some adapter.
#include "adapter/allowances.hpp"
#include "preload/strict/sanitizer.hpp"
#include "preload/strict/words.hpp"
#include "queues/send_queue.hpp"

namespace softhca::preload::strict {
namespace {

using adapter::Loss;
using transport::RequesterState;

/// How far a check looks back in a send queue.
constexpr std::uint32_t longest_look = 512;

/// Visits the requests that wait in the queue, from the last one back to a fence.
template <class Visitor>
void for_each_waiting(const ShadowQp& qp, Visitor visit) {
  for (auto at = qp.sends.rbegin(); at != qp.sends.rend(); ++at) {
    if (qp.has_begun(*at) || precedes(at->index, qp.last_fence) ||
        qp.next_index - at->index > longest_look) {
      return;
    }
    visit(*at);
  }
}

const char* verb_for(const Loss& loss) {
  return loss.kind == Loss::Kind::freed ? "freed" : "unmapped";
}

std::string consequence_of(const Loss& loss) {
  return std::string(
             loss.kind == Loss::Kind::freed
                 ? "\nthe allocator may give it to anybody"
                 : "\na region pins pages, not addresses: the adapter still has the old pages") +
         "; deregister the region first, and register new memory anew";
}

std::string buffers_of(const Request& request) {
  if (request.buffers.empty()) return "no buffer";
  const memory::Segment& first = request.buffers.front().segment;
  return text_of(AddressRange{first.address, first.address + first.length}) +
         (request.buffers.size() > 1 ? " and " + count_of(request.buffers.size() - 1, "more piece")
                                     : "");
}

}  // namespace

void Sanitizer::check_local_keys(const Request& request) {
  const std::uint32_t mask = engine_.site().fabric.state().commons.remote_key_mask;
  if (mask == 0 || request.inlined) return;
  for (const Buffer& buffer : request.buffers) {
    const auto [address, length, key] = buffer.segment;
    const Lkey meant{raw(key) ^ mask};
    if (length == 0 || !locate(adapter(request.adapter), meant, address, length)) continue;
    reporter_.finding(Check::keys, request.site, [&] {
      return request.title() + " gives a region's rkey as its lkey\nit gives " +
             hex(raw(buffer.segment.key)) + ", and the lkey is " + hex(raw(meant)) +
             "; the two are equal on some adapters only" + request.origin();
    });
  }
}

void Sanitizer::check_remote_key(const engine::Peer& peer, Request& request) {
  const adapter::FabricState& fabric = engine_.site().fabric.state();
  const AddressRange remote = request.remote;
  request.had_remote_region =
      locate(fabric, peer.adapter, request.rkey, remote.begin, remote.size()).has_value();
  const std::uint32_t mask = fabric.commons.remote_key_mask;
  if (mask == 0 || !locate(peer.adapter, Lkey{raw(request.rkey)}, remote.begin, remote.size()))
    return;
  reporter_.finding(Check::keys, request.site, [&] {
    return request.title() + " gives a region's lkey as its rkey\nit gives " +
           hex(raw(request.rkey)) + ", and the rkey is " + hex(raw(request.rkey) ^ mask) +
           "; the two are equal on some adapters only" + request.origin();
  });
}

bool Sanitizer::check_lost_memory(const Request& request) {
  const adapter::LossTable& losses =
      engine_.site().fabric.state().strict.losses[ProcessTable::slot_of(
          engine_.site().locker.self)];
  for (const Buffer& buffer : request.buffers) {
    const auto loss = buffer.range.empty()
                          ? std::nullopt
                          : find_loss(losses, request.adapter, buffer.segment.key, buffer.range);
    if (!loss) continue;
    reporter_.finding(Check::lost_memory, request.site, [&] {
      return request.title() + " uses memory that was " + verb_for(*loss) + " under its region\n" +
             text_of(buffer.range) + ", with lkey " + hex(raw(loss->region)) + ", were " +
             verb_for(*loss) + " " + text_of(monotonic_now() - loss->when) + " ago" +
             consequence_of(*loss) + request.origin() + "\n" + verb_for(*loss) +
             " at:" + regions_.site_of(*loss).backtrace();
    });
    return true;
  }
  return false;
}

void Sanitizer::check_remote_loss(const engine::Peer& peer, const Request& request) {
  const adapter::FabricState& fabric = engine_.site().fabric.state();
  const auto target =
      locate(fabric, peer.adapter, request.rkey, request.remote.begin, request.remote.size());
  if (!target) return;
  const ProcessId owner = target->region->owner;
  const adapter::LossTable& losses = fabric.strict.losses[ProcessTable::slot_of(owner)];
  const auto loss = find_loss(losses, peer.adapter.index, target->lkey, target->range);
  if (!loss) return;
  reporter_.finding(Check::lost_memory, request.site, [&] {
    std::string text = request.title() + " reaches memory that its peer has " + verb_for(*loss) +
                       " under the region\nprocess " + std::to_string(losses.pid) + " " +
                       verb_for(*loss) + " " + text_of(request.remote) + ", with rkey " +
                       hex(raw(request.rkey)) + ", " + text_of(monotonic_now() - loss->when) +
                       " ago" + consequence_of(*loss) + request.origin();
    if (owner != engine_.site().locker.self) return text;
    return text + "\n" + verb_for(*loss) + " at:" + regions_.site_of(*loss).backtrace();
  });
}

void Sanitizer::check_local_overlap(const Request& request) {
  if (!checks(Check::fence)) return;
  const auto is_unordered = [&](const Request& fetch) {
    const ShadowQp& qp = *fetch.qp;
    const bool fenced =
        &qp == request.qp && !request.inlined && precedes(fetch.index, qp.last_fence);
    return !fenced && qp.record.connection.state.load() == QpState::rts &&
           (!qp.has_begun(fetch) || (fetch.signaled && !qp.in_doubt));
  };
  for (const Buffer& buffer : request.buffers) {
    const memory::Segment& segment = buffer.segment;
    const AddressRange range = request.inlined
                                   ? AddressRange{segment.address, segment.address + segment.length}
                                   : buffer.range;
    const Request* fetch =
        range.empty() ? nullptr : buffers_.of(Role::fetch_target).find(range, is_unordered);
    if (fetch == nullptr) continue;
    const char* advice =
        request.inlined ? "inline data is copied by the post itself, so poll that completion first"
        : fetch->qp != request.qp ? "no fence orders two QPs, so poll that completion first"
                                  : "set IBV_SEND_FENCE on it, or poll that completion first";
    reporter_.finding(Check::fence, request.site, [&] {
      return request.title() + " may send its buffer before " + fetch->title() +
             " has filled it\n" + "its " + text_of(range) + " overlap that request's " +
             buffers_of(*fetch) + "\n" + advice + request.origin() +
             "\nthe earlier request was posted at:" + fetch->site.backtrace();
    });
  }
}

/// Without a fence a send or a write may pass a read, so it does.
void Sanitizer::check_order(ShadowQp& qp, const Request& request) {
  const transport::OpcodeTraits& kind = transport::traits(request.opcode);
  if (!checks(Check::fence) || !(kind.sends || kind.writes)) return;
  const Request* passed = nullptr;
  for_each_waiting(qp, [&](const Request& read) {
    if (read.opcode != Opcode::read) return;
    if (passed == nullptr) passed = &read;
    if (!kind.writes || read.rkey != request.rkey || request.remote.empty() ||
        read.remote.empty() || !read.remote.overlaps(request.remote)) {
      return;
    }
    reporter_.finding(Check::fence, request.site, [&] {
      return request.title() + " may overwrite the peer's memory before " + read.title() +
             " has read it\nit writes " + text_of(request.remote) + ", and that request reads " +
             text_of(read.remote) + "\nset IBV_SEND_FENCE on it, or poll that completion first" +
             request.origin() + "\nthe earlier request was posted at:" + read.site.backtrace();
    });
  });
  if (passed == nullptr) return;
  reporter_.note(Check::fence);
  pacer_.instruct(qp, [&](RequesterState& state) {
    state.unkindness.delays_response = true;
    state.unkindness.delayed_read = passed->index;
  });
}

void Sanitizer::condemn(ShadowQp& qp, const Request& request, const Reason& reason) {
  pacer_.instruct(qp, [&](RequesterState& state) {
    if (state.unkindness.condemned || state.failure != Status::success || qp.has_begun(request))
      return;
    state.unkindness.condemned = true;
    state.failed = request.index;
    state.last_failure = reason;
  });
}

void Sanitizer::check_read_depth(ShadowQp& qp, const std::optional<engine::Peer>& peer,
                                 const Request& request) {
  const transport::Connection& connection = qp.record.connection;
  if (!checks(Check::read_depth) || !is_reliable(connection.parameters.type) ||
      connection.state.load() != QpState::rts) {
    return;
  }
  const std::uint32_t own_depth = connection.parameters.initiator_depth;
  if (own_depth == 0) {
    reporter_.finding(Check::read_depth, request.site, [&] {
      return request.title() + " needs a read depth, and the QP's max_rd_atomic is 0" +
             "\nset it to 1 or more on the way to RTS, or set rdma_cm's initiator_depth" +
             request.origin();
    });
    condemn(qp, request, reasons::AboveLimit{Quantity::initiator_depth, 1, 0});
    return;
  }
  // A responder without any depth refuses by itself.
  const std::uint32_t peer_depth = peer ? peer->qp.connection.parameters.responder_depth : 0;
  if (peer_depth == 0 || own_depth <= peer_depth) return;
  std::uint32_t outstanding = 1;
  for_each_waiting(qp, [&](const Request& earlier) {
    outstanding += earlier.role == Role::fetch_target ? 1 : 0;
  });
  if (outstanding <= peer_depth) return;
  reporter_.finding(Check::read_depth, request.site, [&] {
    return request.title() + " exceeds its peer's read depth\nwith it " +
           std::to_string(outstanding) + " reads and atomics are outstanding: max_rd_atomic is " +
           std::to_string(own_depth) + ", and the max_dest_rd_atomic of QP " +
           hex(peer->qp.identity.load()) + " is " + std::to_string(peer_depth) +
           "\nmax_rd_atomic must not exceed the peer's max_dest_rd_atomic" + request.origin();
  });
  condemn(qp, request, reasons::AboveLimit{Quantity::responder_depth, outstanding, peer_depth});
}

/// Only the provider knows what an address handle holds, so this reads the entry that it has made.
void Sanitizer::check_datagram_address(ShadowQp& qp, const Request& request) {
  adapter::QpRecord& record = qp.record;
  if (!checks(Check::lid) || record.connection.parameters.type != QpType::ud ||
      record.port() == 0 || qp.adapter.port(record.port()).link_layer != LinkLayer::infiniband) {
    return;
  }
  transport::SendWqe entry;
  if (!queues::peek_wqe(engine_, qp.adapter, record, request.index, entry) || entry.malformed ||
      !transport::traits(entry.opcode).sends) {
    return;
  }
  const Address& address = entry.target.datagram.address;
  if (address.lid != Lid{} || !address.global) return;
  reporter_.finding(Check::lid, request.site, [&] {
    return request.title() + " has an address with a GID and no LID\nport " +
           std::to_string(record.port()) +
           " is InfiniBand, whose switches forward by LID: with dlid 0 it would not arrive"
           "\nexchange the lid of ibv_query_port with the peer, and set dlid for ibv_create_ah" +
           request.origin();
  });
  condemn(qp, request, reasons::NoRoute{address.lid, address.global->destination});
}

/// The messages that this process's other connections have had, less those that `qp` has sent.
std::uint32_t Sanitizer::arrivals_beside(const ShadowQp& qp) const {
  std::uint32_t messages = 0;
  std::uint32_t looked_at = 0;
  for (const auto& [handle, other] : qps_) {
    if (++looked_at > longest_look) break;
    if (&other == &qp || other.record.destination == qp.number) continue;
    messages += load_shared(other.record.receiving.state.message_count);
  }
  return messages;
}

/// The peer's writes may have told the program that it has arrived, or be the change themselves.
void Sanitizer::check_unchanged(const Request& request) {
  const ShadowQp& qp = *request.qp;
  if (!request.fingerprint) return;
  const auto now = buffers_.fingerprint(request);
  if (!now || now == request.fingerprint) return;
  const bool begun = qp.has_begun(request);
  const auto peer_may_write = [](const Buffer& buffer) {
    return allows(buffer.access, Access::remote_write);
  };
  if (begun && (!request.signaled || qp.in_doubt)) return;
  // Gloo notifies one neighbour from the word that the other one writes to.
  if (request.other_arrivals && *request.other_arrivals != arrivals_beside(qp)) return;
  if (qp.arrivals() != request.arrivals &&
      (begun || std::ranges::any_of(request.buffers, peer_may_write)))
    return;
  if (buffers_.overlaps(request, Role::fetch_target) ||
      buffers_.overlaps(request, Role::receive_target))
    return;
  // Programs raise a flag there while earlier writes are in flight, and either value will do.
  const bool only_a_flag = request.opcode == Opcode::write &&
                           now->hash == request.fingerprint->hash && request.remote.size() > 1;
  const bool is_meant =
      only_a_flag ||
      (request.opcode == Opcode::write &&
       adapter::allowances_of_this_process().has(adapter::Allowance::changes_written_memory));
  reporter_.report(
      is_meant ? Severity::warning : Severity::finding, Check::send_buffer, request.site, [&] {
        return (only_a_flag ? "the last byte of " : "the buffer of ") + request.title() +
               " changed between its post and its completion\nit is " + buffers_of(request) +
               "; the adapter may read it at any time until then, and again for a resend" +
               "\npoll the completion first, use another buffer, or post with IBV_SEND_INLINE" +
               request.origin();
      });
}

void Sanitizer::check_before_sending(ShadowQp& qp) {
  std::optional<engine::Peer> peer;
  for (auto at = qp.sends.rbegin(); at != qp.sends.rend() && !qp.has_begun(*at); ++at) {
    if (!check_lost_memory(*at)) check_unchanged(*at);
    if (!at->had_remote_region) continue;
    if (const auto found = peer ? peer : engine::peer_of(engine_, qp.adapter, qp.record)) {
      check_remote_loss(peer.emplace(*found), *at);
    }
  }
}

void Sanitizer::check_rnr(ShadowQp& qp) {
  if (!checks(Check::rnr) || !qp.alive()) return;
  transport::Unkindness& noted = qp.record.sending.state.unkindness;
  const std::uint32_t count = load_shared(noted.not_ready_count);
  if (std::exchange(qp.reported_rnrs, count) == count) return;
  const auto request =
      std::ranges::find(qp.sends, load_shared(noted.not_ready_index), &Request::index);
  if (request == qp.sends.end()) return;
  const bool late = load_shared(noted.receive_was_late);
  reporter_.report(late ? Severity::finding : Severity::warning, Check::rnr, request->site, [&] {
    return request->title() + " met RNR: " +
           (is_connected(qp.record.connection.parameters.type)
                ? "QP " + hex(raw(qp.record.destination))
                : "its target") +
           " had no receive posted\n" +
           (late
                ? "a retry hides that, and costs the RNR timer each time; post each receive before "
                  "anything that lets the peer send"
                : "the receiver has fallen behind; each retry costs the RNR timer, which credits "
                  "or a deeper queue would save") +
           request->origin();
  });
}

}  // namespace softhca::preload::strict
