// Runs a script in one way, and writes down all that a program could see of it.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "simulation/differential/script.hpp"
#include "simulation/differential/ways.hpp"

namespace softhca::differential {

/// A text for each step. Each line is one fact, and starts with a word for its kind.
using Trace = std::vector<std::string>;

/// What scripts have reached.
struct Coverage {
  // These two count successful requests only.
  std::set<Opcode> opcodes;
  std::set<QpType> qp_types;
  std::set<Status> send_statuses, receive_statuses;
  std::set<EventType> events;
};

/// Adds to `coverage`, if there is one.
Trace play(const Model& model, const Script& script, const Way& way, Network& network,
           Coverage* coverage = nullptr);

}  // namespace softhca::differential
