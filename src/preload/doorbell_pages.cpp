#include "preload/doorbell_pages.hpp"

#include <sys/mman.h>

namespace softhca::preload::doorbell_pages {
namespace {

/// The provider may unmap its view at any time, while peers still read the first.
struct Views {
  Mapping first;
  PageHold hold;
  AddressRange providers;
};

std::map<control::FileId, Views>& views() {
  // Never destroyed: other threads may go on while the process exits.
  static auto* const all = new std::map<control::FileId, Views>;
  return *all;
}

bool map_over(AddressRange range, int flags, int file, std::uint64_t offset) {
  return ::syscall(SYS_mmap, range.begin, range.size(), PROT_READ | PROT_WRITE, flags | MAP_FIXED,
                   file, offset) != -1;
}

/// Without its first page, which stays as it is, so that the child of a fork finds it too.
AddressRange find_providers_view(AddressMap& map, const OpenFile& file, std::size_t size) {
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
  if (const auto found = views().find(file.id); found != views().end()) {
    return address_of(found->second.first.data());
  }
  const AddressRange providers = find_providers_view(session.ledger().map(), file, size);
  if (providers.empty()) return refuse(reasons::InvalidValue{Quantity::queue_address, 0});
  SOFTHCA_LET(first, Mapping::anonymous(size));
  const std::uint64_t address = address_of(first.data());
  SOFTHCA_LET(hold, session.ledger().hold_queue({address, address + size}));
  const adapter::Site& site = session.engine().site();
  const int shared_file = site.spaces.find(site.locker.self)->handles().shared_file.get();
  if (!map_over(providers, MAP_SHARED, shared_file, address + page_size())) {
    session.ledger().release(hold);
    return refuse(reasons::SystemError{ENOMEM});
  }
  views().emplace(file.id, Views{std::move(first), hold, providers});
  return address;
}

void release(Session& session, control::FileId file) {
  if (const auto gone = views().extract(file)) session.ledger().release(gone.mapped().hold);
}

void after_fork_in_child() {
  for (const auto& [file, view] : views()) {
    map_over(view.providers, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  }
  views().clear();
}

}  // namespace softhca::preload::doorbell_pages
