// What a `run` that reports or traces shares with its programs and their daemons.
//
// The run log has one JSON object a line. `run` appends a line about itself, and its offset is that
// run's id. Daemons append what they have to say about its programs. Nested runs share the file.
//
// The trace buffer is a file that the programs map, and `run` turns into JSON when they have ended.
#pragma once

#include <array>
#include <atomic>
#include <charconv>
#include <optional>
#include <string_view>

#include "softhca/ids.hpp"

namespace softhca::control {

/// "ID:PATH" of the innermost run that keeps a log.
inline constexpr const char* run_log_variable = "SOFTHCA_FINDINGS";
/// The path of the trace buffer.
inline constexpr const char* trace_variable = "SOFTHCA_TRACE";

struct RunLogPlace {
  std::uint64_t run = 0;
  /// It ends where the variable does, at a null character.
  std::string_view path;

  static std::optional<RunLogPlace> in(std::string_view variable) {
    RunLogPlace place;
    const auto [rest, error] = std::from_chars(variable.begin(), variable.end(), place.run);
    if (error != std::errc{} || rest == variable.end() || *rest != ':') return std::nullopt;
    place.path = {rest + 1, variable.end()};
    return place;
  }
};

struct TraceEvent {
  enum class Kind : std::uint8_t {
    /// Its program was killed while it wrote it.
    unwritten,
    verb,
    cm_event,
    send,
    receive,
    shared_receive,
    completion,
  };

  /// Nanoseconds of the monotonic clock.
  std::uint64_t time;
  /// A wr_id, or the nanoseconds that a verb took.
  std::uint64_t value;
  std::uint32_t length;
  std::int32_t pid;
  /// 0 if there is none, or it is not known.
  std::uint32_t qp;
  /// An errno, an ibv_wc_status, or the status of a CM event.
  std::int32_t status;
  /// A fabric::Verb, an rdma_cm_event_type, an ibv_wr_opcode or an ibv_wc_opcode.
  std::uint8_t code;
  bool signaled;
  /// Written last.
  Kind kind;
};

/// Keeps the first events. All zero is empty.
template <std::size_t Capacity>
struct TraceEvents {
  /// Above the capacity once an event has found no room.
  alignas(64) std::atomic<std::uint64_t> taken;
  alignas(64) std::array<TraceEvent, Capacity> events;

  [[nodiscard]] bool overflowed() const { return taken.load(std::memory_order_relaxed) > Capacity; }
  bool add(const TraceEvent& event) {
    const std::uint64_t index =
        overflowed() ? Capacity : taken.fetch_add(1, std::memory_order_relaxed);
    if (index >= Capacity) return false;
    TraceEvent unfinished = event;
    unfinished.kind = TraceEvent::Kind::unwritten;
    events[index] = unfinished;
    std::atomic_ref(events[index].kind).store(event.kind, std::memory_order_release);
    return true;
  }
};

struct TraceBuffer {
  /// Posts and completions.
  TraceEvents<200'000> work;
  /// Verbs, CM events, and the failed completions for which `work` had no room.
  TraceEvents<50'000> calls;
};

}  // namespace softhca::control
