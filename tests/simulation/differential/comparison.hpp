// Runs one model's scripts in several ways, and finds where their results first differ.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "simulation/differential/player.hpp"
#include "simulation/differential/ways.hpp"

namespace softhca::differential {

struct Difference {
  std::string way;
  /// The kind of the first fact that differs: completion, event, state, memory, counters or
  /// refusal.
  std::string fact;
  /// The first lines that differ, without their numbers. Seeds with one cause tend to share it.
  std::string gist;
  /// All that is needed to understand it and to repeat it.
  std::string report;
};

class Comparison {
 public:
  /// The others are compared with the first of `ways`.
  Comparison(Model model, std::vector<Way> ways);

  /// One for each way that differs.
  std::vector<Difference> run(std::uint64_t seed);
  /// Of the first way.
  [[nodiscard]] const Coverage& coverage() const { return coverage_; }

 private:
  Trace trace_of(const Script& script, std::size_t way);
  [[nodiscard]] Difference explain(const Script& script, const Way& way, const Trace& expected,
                                   const Trace& seen) const;

  Model model_;
  std::vector<Way> ways_;
  std::vector<std::unique_ptr<Network>> networks_;
  Coverage coverage_;
};

}  // namespace softhca::differential
