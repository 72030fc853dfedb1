// Asking the daemon for the words about a failure, and writing them to standard error.
// All of it keeps errno, and none of it lies on the usual path.
#pragma once

#include "abi/control/explaining.hpp"
#include "engine/incident.hpp"

namespace softhca::preload {

class Session;

namespace explanations {

using Topic = control::ExplainHeader::Topic;

/// Gives the daemon what it needs to speak while this process does not ask.
void introduce(Session& session);

void ask(Session& session, Topic topic, ByteView fields, ByteView rest = {});
void tell(Session& session, ProcessId reader, engine::Tone tone, std::string_view text);

}  // namespace explanations
}  // namespace softhca::preload
