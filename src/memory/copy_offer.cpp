#include "memory/copy_offer.hpp"

#include <cerrno>

namespace softhca::memory {
namespace {

using State = OfferBox::State;

bool withdraw(OfferBox& box) {
  State open = State::open;
  return box.state.compare_exchange_strong(open, State::idle);
}

bool holds(const OfferBox& box, const Commons& commons) {
  return reinterpret_cast<const std::atomic<std::uint32_t>*>(
             pointer_to(address_of(&commons) + box.counter))
             ->load() == box.value;
}

/// A stop takes effect as a system call returns. So for a write, which must not be done twice, the
/// call itself says that it is done: its last byte is a zero from the canary's page.
void copy_for(OfferBox& box) {
  const bool writes = box.direction == Direction::write;
  const std::size_t count = std::min<std::size_t>(box.count, box.buffers.size() - 2);
  const std::size_t trailer = writes ? 1 : 0;
  std::array<iovec, 3> there{{{}, box.range, {pointer_to(box.canary + 1), 1}}};
  box.buffers[1 + count] = {&box.unfinished, 1};
  const long moved = move_by_pid(box.pid, box.canary, writes ? Direction::read : Direction::write,
                                 std::span(box.buffers).first(1 + count + trailer),
                                 std::span(there).first(2 + trailer));
  if (moved == static_cast<long>(box.range.iov_len + trailer)) box.unfinished.store(false);
  // EINVAL is what a spoilt call gets.
  if (moved < 0 && errno != EINVAL) box.unreachable.store(box.sender);
}

}  // namespace

CopyOffer::CopyOffer(Space& owner, Direction direction)
    : owner_(owner), box_(owner.offers()), direction_(direction) {
  // The fabric's owner waits for nobody.
  const Locker& locker = owner.home().locker();
  if (!box_.polling.load(std::memory_order_relaxed) || box_.unreachable.load() == locker.self ||
      owner.is_own() || locker.patience == Duration{}) {
    return;
  }
  if (locked_.emplace(box_.lock, Locker{locker.processes, locker.self}).inherited()) withdraw(box_);
  if (!*locked_ || box_.state.load() != State::idle) locked_.reset();
}

void CopyOffer::open(std::size_t count, std::span<std::byte> ours,
                     const std::atomic<std::uint32_t>& counter, std::uint32_t value) {
  Spaces& home = owner_.home();
  const SpaceHandles& own = home.find(home.locker().self)->handles();
  box_.sender = home.locker().self;
  box_.direction = direction_;
  box_.count = static_cast<std::uint32_t>(count);
  box_.pid = own.pid;
  box_.canary = own.canary;
  box_.range = {ours.data(), ours.size()};
  box_.counter = address_of(&counter) - address_of(&home.commons());
  box_.value = value;
  box_.unfinished.store(true, std::memory_order_relaxed);
  box_.state.store(State::open, std::memory_order_release);
}

void CopyOffer::await_taker() const {
  wait_until({}, [&] { return box_.state.load() != State::open; });
}

bool CopyOffer::finish() {
  if (withdraw(box_)) {
    box_.polling.store(false);
    return false;
  }
  // As in Transfer::cut_off: one that is seen stopped is outside its call.
  Spaces& home = owner_.home();
  while (!wait_until(home.locker(), [&] { return box_.state.load() == State::idle; })) {
    spoil(box_.buffers);
    if (home.directory().is_stopped(owner_.process())) break;
  }
  return !box_.unfinished.load();
}

[[gnu::noinline]] bool take_offer(Space& own) {
  OfferBox& box = own.offers();
  Commons& commons = own.home().commons();
  // A thread that changes this process's mappings waits for leases, once it has moved the counter.
  const Lease lease(commons.leases[ProcessTable::slot_of(own.process())]);
  State open = State::open;
  if (!box.state.compare_exchange_strong(open, State::taken)) return false;
  const int saved = errno;
  if (holds(box, commons)) copy_for(box);
  errno = saved;
  box.state.store(State::idle, std::memory_order_release);
  return true;
}

bool settle_offer(Space& owner) {
  OfferBox& box = owner.offers();
  if (box.state.load() == State::idle) return true;
  const ProcessTable& processes = owner.home().commons().processes;
  if (!box.lock.abandoned(processes) || !processes.running(owner.process())) return true;
  withdraw(box);
  return box.state.load() == State::idle;
}

}  // namespace softhca::memory
