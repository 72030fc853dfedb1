// Messages over a fabric's socket. Safe inside the preload library: nothing here is hooked, is a
// cancellation point or raises a signal.
#pragma once

#include <unistd.h>

#include <optional>

#include "abi/control/protocol.hpp"
#include "softhca/reason.hpp"

namespace softhca::control {

/// Whose fabric `run` has said this is, if that may be another user.
inline constinit std::optional<uid_t> named_owner;
inline bool is_trusted(uid_t owner) { return owner == ::geteuid() || named_owner == owner; }

/// A blocking, close-on-exec connection to the daemon of the fabric in `directory`, whose path may
/// have any length.
Result<UniqueFd> connect_to(const char* directory);

/// The non-blocking socket that `connect_to(directory)` reaches.
Result<UniqueFd> listen_in(const char* directory);

/// A closed peer gives DeviceFailed, here and below; a non-blocking socket may give EAGAIN.
Result<> send(int socket, const Message& message);

/// EMFILE: the message's descriptors did not fit into this process. EBADMSG: it was no message.
/// Either way it is consumed.
Result<Message> receive(int socket);

/// Sends `request` and waits for the reply, whose `header.error` is left to the caller.
Result<Message> call(int socket, const Message& request);

}  // namespace softhca::control
