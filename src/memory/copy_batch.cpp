#include "memory/copy_batch.hpp"

#include "memory/piece.hpp"

namespace softhca::memory {
namespace {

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
  // An indirect key's extent has a place in its layout, and no address of its owner's.
  if (remote.region->kind != KeyKind::region) return false;
  if (count_ == capacity || local.direct == nullptr || !suits(remote) ||
      (count_ != 0 && remote.region != remote_.region)) {
    return false;
  }
  if (count_ == 0) remote_ = remote;
  const std::uint64_t address = address_of(local.direct);
  const std::size_t tail =
      tail_of(direction_ == Direction::write ? remote.address : address, local.length);
  here_[1 + 2 * count_] = {local.direct, local.length - tail};
  here_[2 + 2 * count_] = {local.direct + local.length - tail, tail};
  there_[++count_] = {pointer_to(remote.address), local.length};
  widen(local_range_, address, local.length);
  widen(remote_range_, remote.address, local.length);
  return true;
}

std::uint32_t CopyBatch::run() {
  const ProcessId self = spaces_->locker().self;
  if (count_ == 0 || !remote_.space->place_waiting() || !spaces_->find(self)->place_waiting()) {
    return 0;
  }
  const KeyEntry& region = *remote_.region;
  const std::uint32_t version = region.version.load();
  if (version % 2 == 1 || !suits(remote_)) return 0;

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
  long moved = remote_.space->move_by_pid(direction_, here_.first(1 + 2 * count_),
                                          std::span(there_).first(1 + count_));
  std::uint32_t done = 0;
  while (done < count_ && (moved -= static_cast<long>(there_[1 + done].iov_len)) >= 0) ++done;
  return done;
}

}  // namespace softhca::memory
