// The program's queues as the program knows them: what it has posted, and not yet seen complete.
#pragma once

#include <list>
#include <mutex>
#include <vector>

#include "adapter/shared_fabric.hpp"
#include "base/chance.hpp"
#include "memory/range_index.hpp"
#include "preload/strict/call_site.hpp"

namespace softhca::preload::strict {

using memory::AddressRange;

/// Of places in a send queue, which lie on a circle.
inline bool precedes(std::uint32_t index, std::uint32_t other) {
  return static_cast<std::int32_t>(other - index) > 0;
}

/// A field of a shared record, which another executor may be changing.
template <class Field>
Field load_shared(Field& field) {
  return std::atomic_ref(field).load();
}

struct ShadowQp;
struct Request;

/// An entry of a gather or scatter list.
struct Buffer {
  memory::Segment segment;
  /// Empty unless a region of this process covers it.
  AddressRange range;
  Access access{};
  memory::RangeIndex<Request>::Place place;
};

/// Of a request's bytes. The last one is kept apart, since programs use it as a flag.
struct Fingerprint {
  std::uint64_t hash;
  std::byte last;

  bool operator==(const Fingerprint&) const = default;
};

/// What a request does with its buffers.
enum class Role : std::uint8_t { source, fetch_target, receive_target };

/// Enough of a request to name it in a report.
struct Posted {
  /// As in "RDMA write (wr_id 7) on QP 0x4a".
  [[nodiscard]] std::string title() const;
  /// A line break, "posted at:" and the backtrace.
  [[nodiscard]] std::string origin() const;

  std::uint64_t id = 0;
  Role role = Role::source;
  Opcode opcode = Opcode::send;
  /// 0 for a receive of an SRQ.
  Qpn qp_number{};
  /// It has no `id`, and `site` is the later call in which it was found.
  bool direct = false;
  CallSite site;
};

struct Request : Posted {
  // As posted.
  bool signaled = false;
  bool fenced = false;
  bool inlined = false;
  Rkey rkey{};
  AddressRange remote;
  std::vector<Buffer> buffers;
  /// Means something only on a datagram QP.
  const void* address_handle = nullptr;

  /// Null for a receive of an SRQ.
  ShadowQp* qp = nullptr;
  std::uint8_t adapter = 0;
  /// Its place in the send queue, or an earlier one if the program also posts unseen.
  std::uint32_t index = 0;
  /// Of a source that must not change.
  std::optional<Fingerprint> fingerprint;
  /// The peer's writes and reads on this QP until it was posted.
  std::uint32_t arrivals = 0;
  /// The messages of other peers until then, if they may write to its buffers.
  std::optional<std::uint32_t> other_arrivals;
  /// How many of its first bytes were poisoned, and what they were unless all were zero.
  std::uint32_t poisoned = 0;
  Bytes covered;
  /// The rkey was good when it was posted.
  bool had_remote_region = false;
  /// The program may have learnt that it has arrived, and its buffers are no longer watched.
  bool settled = false;
  /// Where the region of a receive was deregistered.
  const CallSite* deregistered_at = nullptr;
};

using Requests = std::list<Request>;

/// A QP's own receive queue, or an SRQ.
struct ShadowReceives {
  Requests requests;
  std::uint32_t asked_depth = 0;
  /// In the shared record: see `engine::is_late_with_receives`.
  std::atomic<bool>* kept_deep = nullptr;
  std::uint8_t adapter = 0;
  /// Keeps `requests` in the order of the ring.
  std::mutex posting;
};

struct ShadowCq {
  adapter::AdapterState& adapter;
  adapter::CqRecord& record;
  std::uint32_t number;
  CallSite site;
  /// Before the provider has rounded it up, where that could be seen.
  std::uint32_t asked_entries = UINT32_MAX;
  /// Those whose sends complete here.
  std::vector<ShadowQp*> qps;
  /// With how many QPs use each.
  std::map<ShadowReceives*, std::uint32_t> receive_queues;
  /// The sums of those queues' depths, as the program asked for them.
  std::uint64_t send_depth = 0, receive_depth = 0;
  /// The latest request that was posted for it.
  std::optional<Posted> latest;

  /// The arming that passed over entries, until the next poll.
  std::optional<CallSite> silent_arming;
  std::uint32_t events_before_arming = 0;
  /// Not only datagram QPs, whose peers send again when they get no answer.
  bool serves_connections = false;
  /// It has been reported, and is treated kindly from now on.
  bool overslept = false;
  bool last_poll_was_empty = false;
};

struct ShadowQp {
  ShadowQp(adapter::AdapterState& its_adapter, Qpn its_number, Chance its_chance)
      : adapter(its_adapter),
        record(adapter.qp(raw(its_number))),
        number(its_number),
        chance(its_chance) {}

  /// False once the daemon has destroyed it unseen, as it does when a context is closed.
  [[nodiscard]] bool alive() const { return record.identity.load() == raw(number); }
  [[nodiscard]] std::string name() const;
  /// Whether the adapter has read the request at least once.
  [[nodiscard]] bool has_begun(const Request& request) const;
  [[nodiscard]] bool is_unacknowledged(const Request& request) const;
  /// Counts the peer's one-sided requests, any of which may have told the program something.
  [[nodiscard]] std::uint32_t arrivals() const;

  adapter::AdapterState& adapter;
  adapter::QpRecord& record;
  Qpn number;
  Chance chance;
  std::uint32_t asked_depth = 0;
  ShadowCq* send_cq = nullptr;
  ShadowCq* receive_cq = nullptr;
  /// Its own, or its SRQ's.
  ShadowReceives* receives = nullptr;
  ShadowReceives own_receives;

  Requests sends;
  /// Keeps `sends` in the order of the ring.
  std::mutex posting;
  /// Requests before this one have completed when it begins.
  std::uint32_t last_fence = 0;
  std::uint32_t next_index = 0;
  std::uint32_t reported_rnrs = 0;
  /// Its completions could not be told from another QP's.
  bool in_doubt = false;
  /// It has sent something since it last received.
  bool expects_reply = false;
  /// The program has asked for inline data, or has looked how much it has got.
  bool knows_inline_limit = false;
  bool compared_roce_versions = false;
};

}  // namespace softhca::preload::strict
