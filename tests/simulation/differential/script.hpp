// A seed's sequence of work. It names no key, address or QPN, so that every way can run it.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "softhca/softhca.hpp"

namespace softhca::differential {

/// An adapter model on one link layer, and what scripts may expect of it.
struct Model {
  std::string name;
  LinkLayer link_layer;
  /// An initiator stands for both ends. A type that is named twice runs twice as often.
  std::vector<QpType> qp_types;
  std::uint32_t max_sges;
  /// Those that it has besides sends, writes, reads and atomics.
  std::vector<Opcode> optional_opcodes;
  /// It has one GID, and no SRQs, multicast, atomics or connections.
  bool only_datagrams = false;

  [[nodiscard]] bool has(Opcode opcode) const;
  [[nodiscard]] bool has_ip() const { return link_layer == LinkLayer::ethernet && !only_datagrams; }
};

/// Which of the two adapters: 0 is a, and 1 is b.
using Side = std::size_t;
constexpr Side peer_of(Side side) { return 1 - side; }

/// All of a side's MRs cover the same memory.
enum class Key : std::uint8_t {
  full,
  /// Of the MR that `ChangeMr` changes.
  changing,
  /// The key that that MR had before it was last deregistered.
  deregistered,
  read_only,
  local_only,
  other_pd,
  unknown,
  window_one,
  window_two,
  /// The key that the type 2 window had before its last bind.
  stale_window,
};
inline constexpr std::size_t key_count = raw(Key::stale_window) + 1;

struct Sge {
  std::uint32_t offset = 0;
  std::uint32_t length = 0;
  Key key = Key::full;
};
using SgList = std::vector<Sge>;

struct Request {
  Opcode opcode = Opcode::send;
  SgList local;
  /// The range of a write, read, atomic or bind, and the key that any of these or an invalidation
  /// names. A bind names the MR here.
  Sge remote;
  WindowType window = WindowType::two;
  Access window_access = remote_access;
  /// The immediate, or an atomic's operand.
  std::uint32_t value = 0;
  bool compare_matches = false;
  /// It names a Q_Key, a DC key or an XRC SRQ that the peer does not have.
  bool misdirected = false;
  bool signaled = true, solicited = false, fenced = false;
};

/// One chain of requests, and receives for the peer.
struct Post {
  enum class Timing : std::uint8_t {
    plain,
    /// The receives come during the first RNR wait.
    late_receives,
    /// The chain is posted in SQD, and leaves when the QP is back in RTS.
    in_sqd,
  };

  Side side = 0;
  std::vector<Request> chain;
  std::vector<SgList> receives;
  Timing timing = Timing::plain;
};

/// Takes both ends through RESET.
struct Connect {
  /// What is wrong with b's end.
  enum class Flaw : std::uint8_t { none, stays_in_init, stays_in_rtr, other_psn, other_mtu };

  /// Nothing happens if all QPs are in RTS.
  bool only_if_broken = false;
  Flaw flaw = Flaw::none;
  std::array<Access, 2> access{remote_access, remote_access};
  Psn psn;
  std::uint8_t retry_count = 0, rnr_retry_count = 0, initiator_depth = 4, responder_depth = 4;
  /// Each side then sends one message, which fills whatever the adapter caches.
  bool warm_up = true;
};

struct ModifyQp {
  Side side = 0;
  std::optional<QpState> state;
  std::optional<Access> access;
};

struct ChangeMr {
  Side side = 0;
  Access access = full_access;
  /// Deregisters it and registers another, instead of reregistering it.
  bool replace = false;
};

/// Arms the CQs, and the SRQ if there is one.
struct Arm {
  Side side = 0;
  Notify notify = Notify::any;
  std::uint32_t srq_limit = 0;
};

using Step = std::variant<Post, Connect, ModifyQp, ChangeMr, Arm>;

/// Memory is divided into slots. The nth request of a chain uses only the nth slot of each side,
/// because a read and a later request may touch memory in either order. Receives use the others.
inline constexpr std::uint32_t longest_chain = 4, slot_count = longest_chain + 2;

struct Script {
  std::uint64_t seed = 0;
  QpType type = QpType::rc;
  Mtu mtu = Mtu::bytes_1024;
  std::uint32_t sges = 1;
  bool srq = false, one_cq = false, signal_all = false, multicast = false;
  /// On Ethernet 0 is IPv4 and 1 is IPv6. Without one, InfiniBand has no GRH.
  std::optional<std::uint8_t> gid_index;
  std::uint8_t service_level = 0;
  std::vector<Step> steps;

  /// Each side has an initiator and a target.
  [[nodiscard]] bool has_two_qps() const { return type == QpType::xrc_initiator || is_dc(type); }
  /// qedr's QP1 has no more than one.
  [[nodiscard]] std::uint32_t receive_sges() const { return is_special(type) ? 1 : sges; }
  /// SRD has no path MTU, and cuts reads and writes into packets of 8 KiB.
  [[nodiscard]] std::uint32_t packet_size() const {
    return type == QpType::srd ? 8192 : bytes_of(mtu);
  }
  [[nodiscard]] std::uint32_t slot_size() const { return 5 * packet_size() + 256; }
  [[nodiscard]] std::uint32_t mr_size() const { return slot_count * slot_size(); }
};

Script make_script(const Model& model, std::uint64_t seed);

/// The message's length.
std::uint32_t length_of(const SgList& list);
/// Whether the response is placed in the request's own SGEs.
bool fetches(Opcode opcode);

}  // namespace softhca::differential
