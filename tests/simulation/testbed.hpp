// Two adapters on a virtual clock, and the helpers that the queue-pair tests share.
#pragma once

#include <gtest/gtest.h>

#include <stdexcept>

#include "embedded/states.hpp"
#include "softhca/softhca.hpp"

namespace softhca {

void PrintTo(const Reason& reason, std::ostream* out);
void PrintTo(const Event& event, std::ostream* out);

namespace testbed {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using Ids = std::vector<std::uint64_t>;
using Statuses = std::vector<Status>;
using Events = std::vector<Event>;

/// The caller's place. The linter's compiler has no std::source_location.
struct Where {
  static Where current(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }

  const char* file;
  int line;
};

inline constexpr PortNumber infiniband = 1;
inline constexpr PortNumber ethernet = 2;
inline constexpr Qkey test_qkey{0x11111111};

/// Ends the test.
[[noreturn]] void give_up(const std::string& why, Where where);

template <class Value>
Value must(Result<Value> result, Where where = Where::current()) {
  if (!result) give_up(describe(result.error()), where);
  if constexpr (!std::is_void_v<Value>) return std::move(*result);
}

/// The reason inside, which must be of that kind.
template <class Kind>
Kind as(const Reason& reason, Where where = Where::current()) {
  if (!reason.is<Kind>()) give_up("another reason: " + describe(reason), where);
  return *reason.as<Kind>();
}

template <class Value>
Reason refusal(const Result<Value>& result) {
  return result ? Reason{} : result.error();
}

/// 0 for success.
template <class Value>
int errno_of(const Result<Value>& result) {
  return result ? 0 : result.error().error_number();
}

/// One adapter with a domain, a CQ and a region.
struct Node {
  static constexpr std::uint32_t memory_size = 1U << 20;

  explicit Node(Adapter on);

  [[nodiscard]] Port port(PortNumber number = infiniband) const;
  /// On this node's CQ, unless `options` names another.
  [[nodiscard]] Result<QueuePair> try_qp(QpOptions options) const;
  [[nodiscard]] QueuePair qp(QpType type = QpType::rc) const;
  /// In RTS, with `test_qkey`.
  [[nodiscard]] QueuePair ready_qp(const QpOptions& options, PortNumber port = infiniband) const;

  [[nodiscard]] std::vector<Segment> at(std::size_t offset, std::uint32_t length) const;
  void write(std::size_t offset, std::string_view text) const;
  [[nodiscard]] std::string read(std::size_t offset, std::size_t length) const;
  /// Posts receives with the ids from `first` on, each at its id times `length`.
  void receive(const QueuePair& on, std::uint64_t first = 1, std::uint32_t count = 1,
               std::uint32_t length = 256) const;

  /// Runs the fabric until there is one.
  Completion next(Where where = Where::current()) const;
  [[nodiscard]] std::vector<Completion> completions() const;
  [[nodiscard]] Ids ids() const;
  [[nodiscard]] Statuses statuses() const;
  [[nodiscard]] Events events() const;

  Adapter adapter;
  ProtectionDomain domain;
  CompletionQueue cq;
  Region memory;
};

struct Pair {
  QueuePair a, b;
};

FabricOptions two_adapters(std::vector<LinkLayer> ports = {}, std::uint32_t packets_per_turn = 0);

struct Testbed {
  explicit Testbed(const FabricOptions& options = two_adapters());

  /// Takes a QP of `a` and one of `b` to RTS, on the port of `options.address`.
  void connect(const Pair& pair, ReadyOptions options = {}) const;
  [[nodiscard]] Pair pair(QpType type = QpType::rc, const ReadyOptions& options = {}) const;
  [[nodiscard]] Address a_to_b(PortNumber port = infiniband,
                               std::optional<std::uint8_t> gid_index = {}) const;
  /// A datagram's way from `a` to a QP of `b`.
  [[nodiscard]] Destination to(const QueuePair& qp, PortNumber port = infiniband) const;

  Fabric fabric;
  Node a, b;
};

class Simulation : public testing::Test, public Testbed {
 protected:
  using Testbed::Testbed;
};

/// Bytes that differ from their neighbours and from other seeds'.
std::string pattern(std::size_t length, unsigned seed = 1);
std::vector<std::byte> bytes_of_text(std::string_view text);

// Behind the API: the adapter's own record of a QP, and its rings.
inline adapter::QpRecord& record_of(const QueuePair& qp) { return qp.state().record(); }
adapter::RingView view_of(const adapter::Ring& ring);
void ring_doorbell(const QueuePair& qp);

}  // namespace testbed
}  // namespace softhca
