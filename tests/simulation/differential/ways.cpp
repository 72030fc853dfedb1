// The tables of models and ways. Only the first two functions reach behind the embedded API.
#include "simulation/differential/ways.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "base/system.hpp"
#include "embedded/states.hpp"
#include "simulation/two_machines.hpp"

namespace softhca::differential {
namespace {

using testbed::must;

/// Everything that is cached about a connection holds for one version of the topology.
void drop_caches(Network& network) { ++network.fabric(0).state().core().fabric().state().topology; }

void reach_by_system_call(const Region& region) {
  region.state().get().entry().way = memory::Way::system_call;
}

class OneFabric : public Network {
 public:
  OneFabric(const Model& model, FabricOptions options) : bed_(with_adapters(model, options)) {
    if (!model.has_ip()) return;
    // The addresses of the two machines, so that datagrams bring the same headers.
    for (const Side side : {0, 1}) {
      const auto host = static_cast<std::uint8_t>(side + 1);
      const std::array<GidEntry, 2> gids{{{testbed::ipv4_host(host), GidType::roce_v2},
                                          {testbed::ipv6_host(host), GidType::roce_v2}}};
      must(node(side).port(1).set_gids({}));
      must(node(side).port(1).set_gids(gids));
    }
  }

  [[nodiscard]] const testbed::Node& node(Side side) const override {
    return side == 0 ? bed_.a : bed_.b;
  }
  [[nodiscard]] const Fabric& fabric(Side /*side*/) const override { return bed_.fabric; }
  void run_for(Duration duration) override { bed_.fabric.advance(duration); }
  void run_until_idle() override { bed_.fabric.run_until_idle(); }

 private:
  static const FabricOptions& with_adapters(const Model& model, FabricOptions& options) {
    options.adapters.assign(2, {model.name, {model.link_layer}});
    return options;
  }

  testbed::Testbed bed_;
};

/// Nobody reads the capture, so it lies in a file without a name, which is emptied all the time.
class CapturedFabric final : public OneFabric {
 public:
  CapturedFabric(const Model& model, int file)
      : OneFabric(model, {.capture = "/proc/self/fd/" + std::to_string(file)}), file_(file) {}

  void run_until_idle() override {
    OneFabric::run_until_idle();
    EXPECT_EQ(::ftruncate(file_.get(), 0), 0);
  }

 private:
  UniqueFd file_;
};

class TwoFabrics final : public Network {
 public:
  explicit TwoFabrics(const Model& model) : machines_(model.name) {}

  [[nodiscard]] const testbed::Node& node(Side side) const override {
    return side == 0 ? machines_.a : machines_.b;
  }
  [[nodiscard]] const Fabric& fabric(Side side) const override {
    return side == 0 ? machines_.fabric_a : machines_.fabric_b;
  }
  [[nodiscard]] bool carries(const Script& script) const override {
    return script.type != QpType::raw_packet && !is_dc(script.type) && !script.multicast;
  }
  void run_for(Duration duration) override {
    machines_.run_until([&, end = machines_.now() + duration] { return machines_.now() > end; });
  }
  void run_until_idle() override {
    machines_.run_until_idle();
    machines_.sent.clear();
  }

 private:
  testbed::TwoMachines machines_;
};

std::unique_ptr<Network> captured_fabric(const Model& model) {
  return std::make_unique<CapturedFabric>(model, ::memfd_create("capture", MFD_CLOEXEC));
}

std::unique_ptr<Network> two_machines(const Model& model) {
  if (!model.has_ip()) return nullptr;
  return std::make_unique<TwoFabrics>(model);
}

}  // namespace

std::unique_ptr<Network> one_fabric(const Model& model) {
  return std::make_unique<OneFabric>(model, FabricOptions{});
}

const std::vector<Model>& all_models() {
  using enum LinkLayer;
  using enum Opcode;
  using enum QpType;
  constexpr QpType xrc = xrc_initiator, dc = dc_initiator;
  static const std::vector of_mlx4{bind_window, local_invalidate, send_with_invalidate, large_send,
                                   no_op};
  static const std::vector of_mlx5{bind_window, local_invalidate, send_with_invalidate, no_op};
  static const std::vector of_rxe{bind_window, local_invalidate, send_with_invalidate, atomic_write,
                                  flush};
  static const std::vector<Model> models{
      {"mlx4", infiniband, {rc, rc, rc, rc, xrc, xrc, uc, uc, ud, ud, gsi, smi}, 16, of_mlx4},
      {"mlx4", ethernet, {rc, rc, rc, rc, xrc, xrc, uc, uc, ud, ud, gsi, raw_packet}, 16, of_mlx4},
      // Its XRC is for programs only.
      {"qedr", ethernet, {rc, rc, rc, rc, rc, rc, rc, gsi}, 4, {}},
      {"mthca", infiniband, {rc, rc, rc, rc, rc, uc, uc, ud, ud, gsi, smi}, 16, {}},
      {"rxe", ethernet, {rc, rc, rc, rc, rc, uc, uc, ud, ud, gsi}, 16, of_rxe},
      {"mlx5", infiniband, {rc, rc, rc, rc, dc, xrc, xrc, uc, uc, ud, ud, gsi, smi}, 16, of_mlx5},
      {"mlx5",
       ethernet,
       {rc, rc, rc, rc, dc, xrc, xrc, uc, uc, ud, ud, gsi, raw_packet},
       16,
       of_mlx5},
      {"efa", ethernet, {srd, srd, srd, ud}, 2, {}, true},
  };
  return models;
}

const std::vector<Way>& all_ways() {
  // Scripts bring their own earlier traffic, so a QP is warm unless something prevents that.
  static const std::vector<Way> ways{
      {.name = "cold", .before_post = drop_caches},
      {.name = "warm"},
      {.name = "under capture", .build = captured_fabric},
      {.name = "in copy mode", .after_registration = reach_by_system_call},
      {.name = "over UDP", .build = two_machines},
  };
  return ways;
}

}  // namespace softhca::differential
