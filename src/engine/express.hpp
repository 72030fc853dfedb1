// Header prediction for the local link. Once a message and its acknowledgement have crossed between
// two RC QPs, what depends only on the connection is known to hold until either QP or the fabric
// changes. An ordinary send, write or read then needs only its own checks, and leaves both QPs
// exactly as the transport would. It refuses nothing: a request that is in any way unusual, or that
// fails a check, is left untouched for the transport.
#pragma once

#include "engine/engine.hpp"

namespace softhca::engine {

/// Whether a pair that has just exchanged a message and its acknowledgement may use it.
inline bool suits_express(const QpRecord& sender, const QpRecord& receiver) {
  return !sender.connection.parameters.strict && sender.connection.parameters.type == QpType::rc &&
         sender.connection.migrated() && receiver.connection.migrated() &&
         sender.connection.parameters.mtu == receiver.connection.parameters.mtu;
}

}  // namespace softhca::engine
