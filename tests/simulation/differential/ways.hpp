// The models, and the ways of running a script that must all give the same results.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "simulation/differential/script.hpp"
#include "simulation/testbed.hpp"

namespace softhca::differential {

/// Two adapters that reach each other through port 1. It serves one script after another.
class Network {
 public:
  virtual ~Network() = default;

  [[nodiscard]] virtual const testbed::Node& node(Side side) const = 0;
  [[nodiscard]] virtual const Fabric& fabric(Side side) const = 0;
  [[nodiscard]] virtual bool carries(const Script& /*script*/) const { return true; }
  /// Runs at least what is due within that time, and no timer that is due later.
  virtual void run_for(Duration duration) = 0;
  virtual void run_until_idle() = 0;
};

std::unique_ptr<Network> one_fabric(const Model& model);

struct Way {
  std::string name;
  /// Null if the model cannot run this way.
  std::function<std::unique_ptr<Network>(const Model&)> build = one_fabric;
  std::function<void(Network&)> before_post;
  std::function<void(const Region&)> after_registration;
};

const std::vector<Model>& all_models();
/// The others are compared with the first.
const std::vector<Way>& all_ways();

}  // namespace softhca::differential
