#include "adapter/channel_events.hpp"

namespace softhca::adapter {

void draw_ticket(AdapterState& adapter, CqRecord& cq) {
  const std::uint64_t ticket = ++adapter.event_tickets;
  cq.ticket.store(ticket);
  adapter.recent_tickets[ticket % adapter.recent_tickets.size()].store(
      Cqn{static_cast<std::uint32_t>(&cq - adapter.cqs.data())});
}

void ChannelEvents::look_at(AdapterState& adapter, Cqn number) {
  const CqRecord& cq = adapter.cq(number);
  if (cq.channel.load() == channel_ && cq.events.load().waiting != 0) {
    known_.emplace(cq.ticket.load(), number);
  }
}

void ChannelEvents::look_at_all(AdapterState& adapter) {
  std::erase_if(cqs_, [&](Cqn number) { return adapter.cq(number).channel.load() != channel_; });
  known_.clear();
  for (const Cqn number : cqs_) look_at(adapter, number);
  tickets_followed_ = 0;
}

CqRecord* ChannelEvents::take_known(AdapterState& adapter) {
  while (!known_.empty()) {
    const auto [ticket, number] = known_.extract(known_.begin()).value();
    CqRecord& cq = adapter.cq(number);
    if (cq.channel.load() != channel_ || cq.ticket.load() != ticket) continue;
    for (CqEvents events = cq.events.load(); events.waiting != 0;) {
      if (!cq.events.compare_exchange_weak(events, {events.waiting - 1, events.delivered + 1})) {
        continue;
      }
      if (events.waiting > 1) draw_ticket(adapter, cq);
      behind_ = events.waiting > 1 || !known_.empty() ? behind_ + 1 : 0;
      return &cq;
    }
  }
  return nullptr;
}

CqRecord* ChannelEvents::take(AdapterState& adapter) {
  const auto& recent = adapter.recent_tickets;
  const std::uint64_t newest = adapter.event_tickets.load();
  const std::uint64_t fresh = newest - std::exchange(seen_ticket_, newest);
  // A ticket that is still being drawn is missed. So every CQ gets a look now and then.
  tickets_followed_ += fresh;
  if (fresh <= recent.size() && tickets_followed_ < cqs_.size()) {
    for (std::uint64_t ticket = newest - fresh + 1; ticket <= newest; ++ticket) {
      look_at(adapter, recent[ticket % recent.size()].load());
    }
    if (CqRecord* cq = take_known(adapter)) return cq;
  }
  look_at_all(adapter);
  return take_known(adapter);
}

std::uint64_t ChannelEvents::sample_backlog(AdapterState& adapter) {
  if (behind_ % 256 != 255) return 0;
  look_at_all(adapter);
  std::uint64_t waiting = 0;
  for (const auto& [ticket, number] : known_) waiting += adapter.cq(number).events.load().waiting;
  return waiting;
}

}  // namespace softhca::adapter
