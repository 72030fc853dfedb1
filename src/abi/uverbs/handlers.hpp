// What each uverbs command does.
#pragma once

#include "abi/uverbs/event_files.hpp"
#include "abi/uverbs/requests.hpp"

namespace softhca::uverbs {

/// One command on its way through the daemon.
struct Call {
  engine::Core& core;
  ChannelWriters& channel_writers;
  control::FileTable& files;
  const std::shared_ptr<adapter::Context>& context;
  const Command& command;
  CommandPrefix prefix;
  control::Message& request;
  control::Message& reply;
};

struct Response {
  Bytes core;
  Bytes provider;
  ResponsePrefix prefix;
};

Result<Response> execute(const Call& call);

}  // namespace softhca::uverbs
