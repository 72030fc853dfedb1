#include "memory/copy_batch.hpp"

#include "memory/copy_offer.hpp"
#include "memory/piece.hpp"

namespace softhca::memory {
namespace {

/// For fewer, handing them over costs more than pinning their pages does.
constexpr std::uint32_t least_offered = 8;

void widen(AddressRange& range, std::uint64_t address, std::uint32_t length) {
  range = {std::min(range.begin, address), std::max(range.end, address + length)};
}

}  // namespace

bool CopyBatch::start(Executor& executor, Direction direction) {
  const std::uint32_t process = ProcessTable::slot_of(executor.locker.self);
  const std::uint32_t thread = executor.lease.index_in(executor.commons.leases[process]);
  if (thread >= executor.commons.batches[process].size()) return false;
  direction_ = direction;
  here_ = executor.commons.batches[process][thread];
  count_ = 0;
  local_range_ = remote_range_ = {UINT64_MAX, 0};
  spaces_ = &executor.spaces;
  return true;
}

bool CopyBatch::add(const Extent& local, const Extent& remote) {
  if (count_ == capacity || local.direct == nullptr || local.length > longest_copy ||
      (count_ == 0 ? !suits(remote) : remote.region != remote_.region)) {
    return false;
  }
  if (count_ == 0) remote_ = remote;
  copies_[count_++] = {local.direct, pointer_to(remote.address), local.length};
  widen(local_range_, address_of(local.direct), local.length);
  widen(remote_range_, remote.address, local.length);
  return true;
}

std::size_t CopyBatch::list(std::byte* Copy::*side, bool apart, std::span<iovec> buffers) const {
  const auto target = direction_ == Direction::write ? &Copy::remote : &Copy::local;
  std::size_t used = 0;
  const std::byte* end = nullptr;
  for (const Copy& copy : std::span(copies_).first(count_)) {
    std::byte* const begin = copy.*side;
    if (!apart && begin == end) {
      buffers[used - 1].iov_len += copy.length;
    } else {
      const std::size_t head =
          apart ? copy.length - tail_of(address_of(copy.*target), copy.length) : 0;
      if (head != 0) buffers[used++] = {begin, head};
      buffers[used++] = {begin + head, copy.length - head};
    }
    end = begin + copy.length;
  }
  return used;
}

std::uint32_t CopyBatch::run() {
  const ProcessId self = spaces_->locker().self;
  if (count_ == 0 || !remote_.space->place_waiting() || !spaces_->find(self)->place_waiting()) {
    return 0;
  }
  const KeyEntry& region = *remote_.region;
  const std::uint32_t version = region.version.load();
  if (version % 2 == 1 || !suits(remote_)) return 0;

  // Before the transfer is announced, or this could undo the owner's spoiling of it.
  here_ = here_.first(1 + list(&Copy::local, true, here_.subspan(1)));
  const bool writes = direction_ == Direction::write;
  const Transfer there(*spaces_, private_object(region.owner), remote_range_.begin,
                       remote_range_.size(), writes ? Transfer::Kind::write : Transfer::Kind::read);
  std::optional<Transfer> here;
  if (!there || (!writes && !here.emplace(*spaces_, private_object(self), local_range_.begin,
                                          local_range_.size(), Transfer::Kind::write))) {
    return 0;
  }
  // The transfer is a fence: the owner either sees it, or has changed the version already.
  if (region.version.load() != version) return 0;
  return run_by_owner(version) ? count_ : run_here();
}

bool CopyBatch::run_by_owner(std::uint32_t version) {
  // Only on these pages does the owner's call never fail half way.
  if (count_ < least_offered || remote_.region->way.load() != Way::own_pointer) return false;
  CopyOffer offer(*remote_.space, direction_);
  if (!offer) return false;
  if (!packed_) packed_ = std::make_unique_for_overwrite<Packed>();
  const bool writes = direction_ == Direction::write;
  const std::span copies = std::span(copies_).first(count_);
  std::byte* end = packed_->data();
  for (const Copy& copy : copies) {
    if (writes) std::memcpy(end, copy.local, copy.length);
    end += copy.length;
  }
  offer.open(list(&Copy::remote, writes, offer.list()), {packed_->data(), end},
             remote_.region->version, version);
  offer.await_taker();
  if (!offer.finish()) return false;
  if (writes) return true;
  const std::byte* from = packed_->data();
  for (const Copy& copy : copies) {
    copy_with_tail_last(copy.local, from, copy.length);
    from += copy.length;
  }
  return true;
}

std::uint32_t CopyBatch::run_here() {
  const std::size_t listed = list(&Copy::remote, false, std::span(there_).subspan(1));
  long moved = remote_.space->move_by_pid(direction_, here_, std::span(there_).first(1 + listed));
  std::uint32_t done = 0;
  while (done < count_ && (moved -= copies_[done].length) >= 0) ++done;
  return done;
}

}  // namespace softhca::memory
