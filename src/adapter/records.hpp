// An adapter's objects as the engine sees them, in memory that all the fabric's processes share.
// All zero is a free record. What one side of a conversation writes lies on cache lines of its own.
#pragma once

#include <array>
#include <atomic>

#include "adapter/allowances.hpp"
#include "adapter/device.hpp"
#include "adapter/subnet_records.hpp"
#include "base/shared_lock.hpp"
#include "base/tally.hpp"
#include "softhca/flow.hpp"
#include "transport/rc/pacing.hpp"
#include "transport/rc/requester.hpp"
#include "transport/rc/responder.hpp"

namespace softhca::adapter {

enum class Cqn : std::uint32_t {};
/// Unique in the fabric.
enum class ChannelId : std::uint32_t { none };
enum class XrcDomainNumber : std::uint32_t { none };

/// Where a path leads, as resolved against one version of the fabric.
struct Route {
  /// 0: unresolved.
  std::uint32_t stamp;
  /// Given to it and to the peer's way back once a message and its acknowledgement have taken them,
  /// and to no other route; or 0. The fast path needs it.
  std::uint32_t pairing;
  bool reachable;
  PortNumber from_port;
  PortNumber to_port;
  std::uint8_t to_adapter;
  Pkey pkey;
  Lid from_lid;
  /// The bytes of each packet that are neither payload nor extended transport headers.
  std::uint8_t overhead;
  /// It leads to another machine, and so is not `reachable` inside the fabric.
  bool foreign;
  /// On InfiniBand, the LID by which the switches forward it.
  Lid to_lid;
  /// What its packets carry. On Ethernet only a VLAN tag has room for one.
  std::uint8_t service_level;

  [[nodiscard]] std::uint32_t topology() const { return stamp / 2; }
  void forget() { stamp = pairing = 0; }
};

struct Traffic {
  Tally sent_bytes, sent_packets, received_bytes, received_packets;
};

/// The receive that a responder has taken and not completed.
struct alignas(8) Hold {
  /// In its own queue: how many it has completed. In a shared one: the entry's slot.
  std::uint32_t position;
  std::uint16_t srq;
  bool from_srq;
  /// Its completion waits for a busy CQ.
  bool parked;

  [[nodiscard]] Hold after_completion() const {
    return from_srq ? Hold{} : Hold{.position = position + 1};
  }
};

/// What remains of a long read's response to another machine.
struct UnsentResponse {
  RemoteAddress address;
  Rkey rkey;
  Srqn srq;
  std::uint32_t length;
  Psn psn;
  /// Later requests have been dropped meanwhile.
  bool turned_away;
  /// None of the response has left yet.
  bool first;
};

/// What faults have decided about work that could not leave at once, so that it counts only once.
struct TapNotes {
  /// The position after that of the last request that was counted.
  std::uint32_t requests_judged;
  /// The fault that fails that request, or 0.
  std::uint32_t failing_fault;
  /// The next packet has been recorded and has passed, but its receiver was busy.
  bool packet_judged;
};

/// How a QP's last doorbell came to be served.
enum class Ringing : std::uint8_t {
  unknown,
  /// By a hook.
  heard,
  /// By the daemon.
  unheard,
  /// By its own program, in a library's progress loop.
  polled,
};

struct QpRecord {
  /// Its number in the adapter while it lives, which for a special QP is not 0 or 1. Written last.
  std::atomic<std::uint32_t> identity;
  /// A command waits for the locks: executors keep off.
  std::atomic<bool> wanted;
  bool blocks_own_multicast;
  bool network_interface;
  std::atomic<Ringing> ringing;
  /// See Device::refusal_breaks_link.
  std::atomic<bool> link_broken;
  /// The daemon keeps an explanation for whoever polls this QP's error, and so learns the wr_id.
  std::atomic<bool> explanation_waits;
  /// A send CQE waits for the CQ that its receives use too, so no reply may complete yet.
  std::atomic<bool> send_cqe_owed;
  /// Its program's, from when that first posts receives.
  std::atomic<Allowances> allowances;
  ProcessId owner;
  transport::Connection connection;
  Cqn send_cq, receive_cq;
  Srqn srq;
  XrcDomainNumber xrc_domain;
  Qpn destination;
  Ring send_ring, receive_ring;
  std::uint64_t completion_handle;
  std::array<Path, 2> paths;
  /// Of a DC target.
  std::uint64_t dc_key;

  struct alignas(64) Sending {
    SharedLock lock;
    Route route;
    std::uint64_t notes;
    transport::RequesterState state;
    /// Each transport that keeps more has a member of its own, here and in `receiving`.
    transport::rc::Recovery rc;
    /// The deadline that the fabric's owner has been told of.
    Instant announced;
    /// Until then the owner leaves posts alone, which their process is holding for a batch.
    Instant held_until;
    std::array<Traffic, max_ports> traffic;
    /// Why a packet of its went unanswered.
    Reason last_drop;
    TapNotes tapped;
    /// The position of the WQE that `send_cqe_owed` is about.
    std::uint32_t owed_index;
    /// Recipients that have had the multicast datagram or frame which met a busy one.
    std::uint32_t copies_delivered;
  } sending;

  struct alignas(64) Receiving {
    SharedLock lock;
    Route route;
    std::atomic<Hold> hold;
    /// Receives known to be posted, which saves reading the consumer's record.
    std::uint32_t posted;
    /// The last arrival found no receive.
    bool starved;
    /// Strict mode has seen its owner keep many receives posted.
    std::atomic<bool> kept_deep;
    transport::ResponderState state;
    transport::rc::Sequence rc;
    std::array<Traffic, max_ports> traffic;
    transport::Cqe parked;
    transport::ResponderRecords records;
    std::array<std::uint64_t, receive_note_words> notes;
  } receiving;

  /// For a peer on another machine.
  struct alignas(64) Udp {
    /// Under the sending lock.
    transport::rc::Pacing pacing;
    /// Under the receiving lock. It holds while its next part is due at some time other than zero.
    UnsentResponse response;
    std::atomic<Instant> response_due;
    /// Its program may have seen a message whose acknowledgement has not left yet.
    std::atomic<bool> owes_acknowledgement;
  } udp;

  [[nodiscard]] const Path& path() const { return paths[connection.paths().path]; }
  [[nodiscard]] const Path& alternate_path() const { return paths[connection.paths().path ^ 1]; }
  [[nodiscard]] bool has_heard_peer() const {
    return receiving.state.message_count != 0 || receiving.rc.received != 0;
  }
  /// Whether the IP packets that are sent to it pass its port's flow rules first.
  [[nodiscard]] bool is_steered() const {
    return network_interface && connection.state.load() != QpState::reset;
  }
  [[nodiscard]] PortNumber port() const { return path().address.port; }
};
// With the heaps of the daemon and the preload library, an idle QP has to stay within 2 KiB.
static_assert(sizeof(QpRecord) <= 1344);

/// What the holder of a lock is about to do to a QP's hold, so that an heir can finish it.
struct HoldIntent {
  /// The QP's identity, or 0 for no intent.
  std::atomic<std::uint32_t> qp;
  /// The queue's own count before the step.
  std::uint32_t before;
  Hold hold;
  /// Of a CQ, in place of those: the turn of a receive slot, with bit 32 set; or 0.
  std::atomic<std::uint64_t> slot;
};

struct alignas(8) CqEvents {
  std::uint32_t waiting;
  std::uint32_t delivered;
};

/// An event waits for `count` CQEs, but for no more than `microseconds` after the first.
struct alignas(4) Moderation {
  std::uint16_t count;
  std::uint16_t microseconds;
};

struct alignas(64) CqRecord {
  SharedLock lock;
  std::uint32_t produced;
  /// Entries that are known to be free, which saves reading the consumer's record.
  std::uint32_t room;
  std::uint32_t capacity;
  HoldIntent intent;
  Ring ring;
  /// Views of the ring hold until this changes.
  std::uint32_t resizes;
  ProcessId owner;
  Notify armed;
  bool timestamps;
  std::atomic<bool> overrun;
  /// Asked for while the lock was busy.
  std::atomic<Notify> arm_owed;
  /// When strict mode had an arming pass over its entries; and whether that had to be undone.
  std::atomic<Instant> silent_since;
  std::atomic<bool> overslept;

  /// `produced` after the last solicited entry, and at the last event.
  alignas(64) std::uint32_t solicited_until;
  std::uint32_t notified_until;
  std::uint32_t events_fired;
  std::atomic<ChannelId> channel;
  std::atomic<CqEvents> events;
  /// Orders the waiting events of a channel's CQs.
  std::atomic<std::uint64_t> ticket;
  std::uint64_t user_handle;
  std::uint64_t arm_record;
  std::uint64_t notes;
  /// Its consumer is known to use ibv_poll_cq, where the preload library sees each error.
  std::atomic<bool> polls_are_heard;
  /// The same for ibv_req_notify_cq, so that its doorbell has nothing new to say.
  bool arming_is_heard;
  /// The CQEs whose event moderation is holding back.
  std::uint16_t held_back;
  std::atomic<Moderation> moderation;
  /// The turn of the last receive slot whose CQE has come here.
  std::uint32_t last_slot;
  std::atomic<std::uint32_t> offers_passed;
  /// Its consumer need not say what it has read, so there is always room.
  bool ignores_overrun;
  /// While there is one, the consumer may have read more than it has said.
  std::atomic<std::uint16_t> open_polls;

  // Senders read these, also while the consumer writes the CQEs itself.
  /// Held from before a peer can see a request until its CQE is here. See link/reply_order.hpp.
  alignas(64) SharedLock request_in_delivery;
  /// Receives may be posted that complete here.
  std::atomic<bool> takes_receives;
  /// Its consumer is polling it, and has not armed it; see queues/slots.hpp.
  std::atomic<bool> takes_slots;

  /// Held by another process while it fills a slot for this CQ, or locks the CQ. So no slot ever
  /// waits for a CQ that a stopped sender has, which would hold up the slots behind it.
  alignas(64) SharedLock visitor;
};

/// A place in a receive queue.
struct alignas(8) ReceiveCursor {
  std::uint32_t consumed = 0;
  /// The next entry of a shared queue, whose entries form a list.
  std::uint32_t slot = 0;
};

struct alignas(64) SrqRecord {
  std::atomic<bool> live;
  /// As for a QP's own queue.
  std::atomic<bool> kept_deep;
  ProcessId owner;
  memory::Domain domain;
  XrcDomainNumber xrc_domain;
  Cqn cq;
  Ring ring;
  std::uint32_t completion_handle;

  alignas(64) SharedLock lock;
  std::uint32_t posted;
  std::atomic<ReceiveCursor> cursor;
  /// 0 once the event has fired.
  std::atomic<std::uint32_t> limit;
  HoldIntent intent;
};

struct AddressRecord {
  std::atomic<bool> live;
  memory::Domain domain;
  Address address;
};

/// The hw_counters, and the error counters of PortInfo.
enum class Count : std::uint8_t {
  sq_local_length,
  sq_local_qp_operation,
  sq_local_protection,
  sq_flushed,
  sq_window_bind,
  sq_bad_response,
  sq_remote_invalid_request,
  sq_remote_access,
  sq_remote_operation,
  sq_retries_exceeded,
  sq_rnr_retries_exceeded,
  sq_rnr,
  sq_out_of_sequence,
  sq_timeout,
  rq_local_length,
  rq_local_protection,
  rq_flushed,
  rq_invalid_request,
  rq_access,
  rq_rnr,
  rq_out_of_sequence,
  rq_duplicate,
  rq_datagram_dropped,
  bad_pkey,
  bad_qkey,
  transmit_discards,
  /// Packets with a bad CRC.
  receive_errors,
  link_downed,
  multicast_sent,
  multicast_received,
  /// What has reached the port, and no QP that could count it.
  stray_packets,
  stray_bytes,
  /// Packets from other machines that were dropped, by the check that they failed.
  network_malformed,
  network_bad_icrc,
  network_wrong_address,
  network_no_qp,
  network_qp_busy,
  /// Retransmissions ahead of the timeout.
  network_probes,
  size,
};

struct PortRecord {
  LinkLayer link_layer;
  /// Active: it carries data.
  std::atomic<bool> up;
  Lid lid;
  std::uint8_t lid_mask_count;
  /// The active one.
  Mtu mtu;
  Lid manager_lid;
  LinkRecord link;
  /// The physical port that it is, or that it shares.
  PortAddress place;
  Guid guid;
  Mac mac;
  /// Rows of `gids` beyond this are empty.
  std::atomic<std::uint16_t> gids_used;
  std::array<Pkey, 128> pkeys;
  std::array<GidEntry, 128> gids;

  // Executors write the rest, so it has a page of its own.
  /// The datagrams that its QP1 has sent for virtual functions, each of which took a PSN.
  alignas(4096) std::atomic<std::uint32_t> tunnelled;
  alignas(64) std::array<std::atomic<std::uint64_t>, raw(Count::size)> counts;

  [[nodiscard]] bool has_lid(Lid other) const { return covers(lid, lid_mask_count, other); }
  [[nodiscard]] std::uint8_t path_bits_of(std::uint16_t bits) const {
    return static_cast<std::uint8_t>(bits & ((1U << lid_mask_count % 8) - 1));
  }
  void count(Count what) { counts[raw(what)].fetch_add(1, std::memory_order_relaxed); }
};

struct MulticastTable {
  static constexpr std::uint32_t max_groups = 8192;
  static constexpr std::uint32_t max_members = 255;

  struct Members {
    std::atomic<std::uint32_t> used;
    /// QP identities; 0 for a gap.
    std::array<std::atomic<std::uint32_t>, max_members> qps;
  };

  std::atomic<std::uint32_t> used;
  std::array<Gid, max_groups> groups;
  std::array<Members, max_groups> members;
};

/// Receive-side scaling: the hash picks one of the work queues in its table's rows.
struct Spreading {
  /// In `FlowTable::spreading_rows`.
  std::uint32_t first;
  /// A power of two; 0 for a QP that receives by itself.
  std::uint32_t count;
  ReceiveHash hash;
};

struct FlowRecord {
  /// The QP's identity; 0 for a gap. Written last.
  std::atomic<std::uint32_t> qp;
  FlowRule rule;
  Spreading spreading;
};

struct FlowTable {
  std::atomic<std::uint32_t> used;
  std::array<FlowRecord, 4096> flows;
  /// The identities of work queues.
  std::array<std::uint32_t, 1U << 17> spreading_rows;
};

}  // namespace softhca::adapter
