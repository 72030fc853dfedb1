// Asking the daemon for the words about a failure, and writing them to standard error.
// All of it keeps errno, and none of it lies on the usual path.
#pragma once

#include "abi/control/explaining.hpp"
#include "preload/descriptors.hpp"
#include "queues/incident.hpp"

namespace softhca::preload {

class Session;

namespace explanations {

using Topic = control::ExplainHeader::Topic;

/// Gives the daemon what it needs to speak while this process does not ask.
void introduce(Session& session);

/// One line of our own, for when there is no daemon to ask.
void say(std::string_view text);

void ask(Session& session, Topic topic, ByteView fields, ByteView rest = {});
void tell(Session& session, ProcessId reader, engine::Tone tone, std::string_view text);

/// Explains `result` if it is a refusal, and passes it on. With the session's mutex held.
Result<> of_command(Session& session, const OpenFile& file, ByteView written, Result<> result);
/// Explains the response to GET_EVENT, if it tells of a failure.
void of_cm_event(Session& session, ByteView response);
/// How many of this thread's commands have failed. A call that fails without adding to them was
/// refused by the library.
unsigned commands_failed();
/// For one that has been refused with an explanation of its own.
void count_failed_command();

/// Shows in `status` that this thread is blocked in the file, until `end_wait`.
void begin_wait(const OpenFile& file);
void end_wait();

}  // namespace explanations
}  // namespace softhca::preload
