// Failing the calls that a `fail` fault names, before they have changed anything.
#pragma once

#include "abi/uverbs/requests.hpp"
#include "fabric/faults/spec.hpp"
#include "preload/descriptors.hpp"
#include "preload/session.hpp"

namespace softhca::preload::verb_faults {

/// A command as the program knows it. Some have no name.
struct NamedCall {
  std::optional<fabric::Verb> verb;
  std::optional<Qpn> qp;
  /// Of a command to the firmware.
  std::uint16_t opcode = 0;
};
NamedCall name_call(Session& session, const OpenFile& file, const uverbs::Command& command);
/// `command` is one of RDMA_USER_CM_CMD_*.
std::optional<fabric::Verb> cm_verb_of(std::uint32_t command);

Result<> check(Session& session, const OpenFile& file, const uverbs::Command& command);
Result<> check_cm(Session& session, std::uint32_t command);

/// Ordinary posts and polls must not pay for a look, so the interposer asks this once for each CQ.
bool any_on_data_path(Session& session);
/// For a post or a poll: the errno, which it also sets and explains, or 0.
int injected_error(const engine::Engine& engine, const adapter::AdapterState& adapter,
                   fabric::Verb verb, std::optional<Qpn> qp);

}  // namespace softhca::preload::verb_faults
