// What would stop a command on Linux only for want of a privilege, or because of how this machine
// is set up. Such a command passes with a note in the log, and is a finding in strict mode.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "abi/uverbs/requests.hpp"
#include "base/strict_checks.hpp"
#include "memory/mappings/address_map.hpp"

namespace softhca::preload {

class Session;

struct Obstacle {
  Check check;
  /// 0 if Linux takes the command, and the harm comes later.
  int error;
  /// A headline and its advice, one a line.
  std::string_view text;
};

/// `areas` are the mappings that a region is to be made of.
std::optional<Obstacle> obstacle_to(const uverbs::Request& request, adapter::AdapterState& adapter,
                                    std::span<const memory::Area> areas);

/// With the session's mutex held.
void note_once(Session& session, const Obstacle& obstacle);

}  // namespace softhca::preload
