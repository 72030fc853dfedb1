// What a QP's requester and responder share: its state, its parameters and its pending events.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "memory/reach.hpp"
#include "softhca/reason.hpp"

namespace softhca::transport {

/// The most reads and atomics that a responder remembers for replay.
inline constexpr std::uint32_t max_responder_depth = 32;

/// Changed only while both halves of the QP are locked.
struct Parameters {
  QpType type;
  bool signal_all;
  bool shared_receives;
  bool notify_when_drained;
  /// Whether it answers atomic writes and flushes.
  bool placement;
  /// Its fabric is strict, and may ask for the bytes of a write to land out of order.
  bool strict, shuffles_writes;
  Access access;
  std::uint8_t initiator_depth;
  std::uint8_t responder_depth;
  std::uint8_t min_rnr_timer;
  std::uint8_t retry_count;
  std::uint8_t rnr_retry_count;
  /// For each of the two paths.
  std::array<std::uint8_t, 2> timeouts;
  Qpn number;
  memory::Domain domain;
  std::uint32_t mtu;
  std::uint32_t max_message;
  Qkey qkey;

  /// What its responder allows. A depth of 0 turns reads and atomics off.
  [[nodiscard]] Access enabled() const {
    return responder_depth != 0 ? access : access & Access::remote_write;
  }
  [[nodiscard]] memory::Bearer as_requester() const { return {KeyUse::request, domain, number}; }
};

/// What a caller knows of a QP. It is passed by value, so that constants get the rules compiled for
/// their case.
struct Mode {
  QpType type;
  /// False if it is certain that neither strict mode nor a fault takes part.
  bool watched;
};

/// Like every struct in an atomic, it is aligned to its size, or clang would call libatomic.
struct alignas(2) Migration {
  MigrationState state;
  /// Which of the two paths is the primary one now.
  std::uint8_t path;
};

/// A set of EventType bits, and one more for a flush that is owed.
using EventSet = std::uint32_t;
constexpr EventSet bit_of(EventType type) { return 1U << raw(type); }
inline constexpr EventSet flush_owed = 1U << 31;

struct Connection {
  std::atomic<QpState> state;
  std::atomic<Migration> migration;
  /// Raised under either lock, and taken by the fabric's owner.
  std::atomic<EventSet> events;
  Parameters parameters;

  void raise(EventType type) { events.fetch_or(bit_of(type)); }

  /// Enters the error state; the flush follows once the caller has unlocked. False if it was there.
  bool fail() {
    if (state.exchange(QpState::error) == QpState::error) return false;
    events.fetch_or(flush_owed);
    return true;
  }

  [[nodiscard]] Migration paths() const { return migration.load(std::memory_order_relaxed); }
  [[nodiscard]] bool migrated() const { return paths().state == MigrationState::migrated; }

  /// Switches to the alternate path, if it is armed.
  bool migrate();

  /// Follows the MigReq bit of an arriving packet. False if the packet must be dropped.
  bool hear(bool peer_migrated, bool came_by_alternate_path);
};

}  // namespace softhca::transport
