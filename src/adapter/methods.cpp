#include "adapter/methods.hpp"

#include <rdma/rdma_user_ioctl_cmds.h>

namespace softhca::adapter {

ByteView Arguments::find(std::uint16_t id) const {
  for (std::size_t at = 0; at < attributes_.size(); at += sizeof(ib_uverbs_attr)) {
    const ByteView attribute = attributes_.subspan(at, sizeof(ib_uverbs_attr));
    if (load<ib_uverbs_attr>(attribute.data()).attr_id == id) return attribute;
  }
  return {};
}

std::uint16_t Arguments::length(std::uint16_t id) const {
  return load_prefix<ib_uverbs_attr>(find(id)).len;
}

ByteView Arguments::bytes(std::uint16_t id) const {
  const ByteView found = find(id);
  if (found.empty()) return {};
  const auto attribute = load<ib_uverbs_attr>(found.data());
  return attribute.len > sizeof attribute.data
             ? inputs_.subspan(attribute.data, attribute.len)
             : found.subspan(offsetof(ib_uverbs_attr, data), attribute.len);
}

std::uint64_t Arguments::long_word(std::uint16_t id) const {
  const auto attribute = load_prefix<ib_uverbs_attr>(find(id));
  return attribute.len == 0 ? attribute.data : load_prefix<std::uint64_t>(bytes(id));
}

}  // namespace softhca::adapter
