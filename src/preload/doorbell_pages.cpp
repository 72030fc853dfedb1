#include "preload/doorbell_pages.hpp"

namespace softhca::preload::doorbell_pages {
namespace {

using memory::AddressRange;
using memory::Area;

/// Without its first page, which stays as it is, so that the child of a fork finds it too.
AddressRange find_providers_view(memory::AddressMap& map, const OpenFile& file, std::size_t size) {
  const std::vector<Area> areas = map.areas_in({0, memory::shared_file_size});
  for (auto area = areas.begin(); area != areas.end(); ++area) {
    if (area->inode != file.inode || area->device != file.device || area->offset != 0) continue;
    const AddressRange rest{area->range.begin + page_size(), area->range.begin + size};
    const auto last = area->range.end == rest.begin ? std::next(area) : area;
    if (last != areas.end() && last->range.begin <= rest.begin && last->range.end >= rest.end) {
      return rest;
    }
  }
  return {};
}

}  // namespace

Result<std::uint64_t> share(Session& session, const OpenFile& file, std::size_t size) {
  const Holder holder{file.id, ObjectKind::process, 0};
  if (const auto found = session.holdings.find(holder); found != session.holdings.end()) {
    return found->second.queues.front().pages.begin;
  }
  const AddressRange providers = find_providers_view(session.map(), file, size);
  if (providers.empty()) return refuse(reasons::InvalidValue{Quantity::queue_address, 0});
  // The provider may unmap its view at any time, while peers still read this one.
  SOFTHCA_LET(first, session.queue_pages().allocate(size));
  if (const auto mapped = session.queue_pages().map_view(providers, first.begin + page_size());
      !mapped) {
    session.queue_pages().release({first});
    return refuse(mapped.error());
  }
  session.holdings[holder].queues = {{first}};
  return first.begin;
}

}  // namespace softhca::preload::doorbell_pages
