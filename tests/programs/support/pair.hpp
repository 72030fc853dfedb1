// The two ends of a connection, in one process or in two, and suites that run over all of them.
#pragma once

#include "programs/support/process.hpp"
#include "programs/support/queue_pair.hpp"

namespace programs {

/// One end, with a context and a protection domain of its own.
struct Side {
  static constexpr std::size_t buffer_size = 256 * KiB;

  explicit Side(const Port& port = any_port(), const QpShape& shape = {})
      : device(port), buffer(device, buffer_size), qp(device, shape) {}

  Device device;
  Buffer buffer;
  QueuePair qp;
};

/// Two connected ends in this process.
struct Pair {
  explicit Pair(const Port& port = any_port(), const QpShape& shape = {},
                const QpSettings& settings = {})
      : a(port, shape), b(port, shape) {
    connect(a.qp, b.qp, settings);
  }

  Side a, b;
};

enum class Where { same_process, other_process };

/// A Side that may live in a child process, where it does nothing but what `run` hands it.
class Peer {
 public:
  explicit Peer(const Port& port = any_port(), const QpShape& shape = {},
                Where where = Where::other_process);

  /// Calls `action(Side&)` where the peer lives, and gives its result. Both travel as bytes: the
  /// action captures plain values, by value, and neither `this` nor a reference.
  template <class Action>
  auto run(Action action) {
    using Value = std::invoke_result_t<Action, Side&>;
    static_assert(std::is_trivially_copyable_v<Action> && sizeof action <= largest_value);
    const Thunk thunk = [](void* closure, Side& side, void* result) {
      if constexpr (std::is_void_v<Value>) {
        (*static_cast<Action*>(closure))(side);
      } else {
        *static_cast<Value*>(result) = (*static_cast<Action*>(closure))(side);
      }
    };
    if constexpr (std::is_void_v<Value>) {
      call({thunk, sizeof action, 0}, &action, nullptr);
    } else {
      constexpr std::size_t size = sizeof(Value);  // NOLINT(bugprone-sizeof-expression): any type
      static_assert(std::is_trivially_copyable_v<Value> && size <= largest_value);
      Value value{};
      call({thunk, sizeof action, size}, &action, &value);
      return value;
    }
  }

  /// Takes both QPs to RTS.
  void connect(QueuePair& qp, const QpSettings& settings = {});
  /// Into the peer's buffer.
  Remote remote(std::size_t offset = 0);
  void receive(std::size_t offset, std::size_t length, std::uint64_t id = 0);
  ibv_wc received();
  ibv_qp_state state();
  void fill(std::size_t offset, std::size_t length, std::size_t seed);
  /// These print the first wrong byte.
  bool holds(std::size_t offset, std::size_t length, std::size_t seed);
  bool holds_only(std::size_t offset, std::size_t length, std::size_t seed);
  bool is_untouched() { return holds_only(0, 0, 0); }

  Child& process() { return child_.value(); }

 private:
  static constexpr std::size_t largest_value = 1024;
  using Thunk = void (*)(void* closure, Side& side, void* result);
  struct Call {
    Thunk thunk;
    std::size_t closure_size, result_size;
  };

  void call(const Call& what, void* closure, void* result);
  static void serve(Side& side, const Pipe& parent);

  std::optional<Side> side_;
  std::optional<Child> child_;
};

struct Scenario {
  ibv_qp_type type;
  Link link;
  Where where;
};

/// The scenarios of a suite: every combination of these.
struct Scenarios {
  std::vector<ibv_qp_type> types{IBV_QPT_RC};
  std::vector<Link> links{Link::infiniband, Link::roce};
  std::vector<Where> places{Where::same_process};

  std::vector<Scenario> list() const;
};

inline const std::vector<ibv_qp_type> all_types{IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};
inline const std::vector<ibv_qp_type> connected_types{IBV_QPT_RC, IBV_QPT_UC};
inline const std::vector<Where> both_places{Where::same_process, Where::other_process};

/// As in "RC_RoCE_TwoProcesses".
void PrintTo(const Scenario& scenario, std::ostream* out);

/// Finds a port for the scenario. It skips the test where the fabric has no such link or QP type.
class ScenarioTest : public testing::TestWithParam<Scenario> {
 protected:
  void SetUp() override;
  ibv_qp_type type() const { return GetParam().type; }
  Link link() const { return GetParam().link; }

  Port port;
};

/// Starts each test with `local` connected to `peer`.
class ConnectedTest : public ScenarioTest {
 protected:
  void SetUp() override;
  /// Replaces both ends.
  void reconnect(const QpSettings& settings, QpShape shape = {});

  std::optional<Peer> peer;
  std::optional<Side> local;
};

/// Declares a suite for TEST_P, as in `SCENARIO_SUITE(Send, ConnectedTest, .types = all_types);`.
#define SCENARIO_SUITE(Suite, Fixture, ...)                                                     \
  using Suite = Fixture;                                                                        \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(programs::Scenarios{__VA_ARGS__}.list()), \
                           testing::PrintToStringParamName())

}  // namespace programs
