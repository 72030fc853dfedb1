#include "adapter/model.hpp"

#include "adapter/condense.hpp"

namespace softhca::adapter {

[[gnu::noinline]] Model::Fetched Model::fetch_plain(const RingView& ring, std::uint32_t index,
                                                    transport::PlainRequest& plain) const {
  transport::SendRequest request;
  if (!fetch_send(ring, index, QpType::rc, request)) return Fetched::nothing;
  return condense(request, false, plain);
}

}  // namespace softhca::adapter
