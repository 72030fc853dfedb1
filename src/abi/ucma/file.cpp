// Commands in and responses out, and a token in the program's pipe for each event.
#include "abi/ucma/file.hpp"

#include "abi/ucma/commands.hpp"
#include "abi/ucma/prefetched_answers.hpp"
#include "base/result.hpp"

namespace softhca::ucma {

Result<std::unique_ptr<File>> File::open(Device& device, control::FileTable& files,
                                         control::Message& reply) {
  SOFTHCA_LET(readiness, control::Readiness::create());
  reply.descriptors.push_back(readiness.take_reader());
  return std::make_unique<File>(device, files, std::move(readiness));
}

File::File(Device& device, control::FileTable& files, control::Readiness readiness)
    : device_(device), files_(files), readiness_(std::move(readiness)) {
  devices = files.devices();
  owner = files.process();
}

File::~File() { device_.close(*this); }

Result<> File::write(control::Message& request, control::Message& reply) {
  File* named = dynamic_cast<File*>(files_.find(request.header.other_file));
  const auto response = execute(device_, *this, request.body, named);
  if (!response) {
    // A GET_EVENT that fails has used up a token, and no event.
    events_removed();
    return refuse(response.error());
  }
  reply.body = to_bytes(ReplyPrefix{response->address, response->bytes.size()});
  reply.body.insert(reply.body.end(), response->bytes.begin(), response->bytes.end());
  reply.body.insert(reply.body.end(), response->prefetched.begin(), response->prefetched.end());
  return {};
}

}  // namespace softhca::ucma
