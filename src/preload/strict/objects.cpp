// Following the program's objects from their creation to their end, or to its exit.
#include <rdma/ib_user_verbs.h>
#include <sched.h>

#include "diagnose/reasons/names.hpp"
#include "preload/explanations.hpp"
#include "preload/strict/sanitizer.hpp"
#include "preload/strict/words.hpp"

namespace softhca::preload::strict {
namespace {

template <class Response>
Response response_to(const Sanitizer::Call& call) {
  const uverbs::ResponseBuffer& buffer = call.command.response;
  return load_prefix<Response>({pointer_to(buffer.address), buffer.core_size});
}

/// Each response but a flow's starts with it.
Handle handle_in(const Sanitizer::Call& call) { return response_to<Handle>(call); }

/// Of the objects about which there is no more to know.
std::optional<ObjectKind> plain_kind_made_by(const uverbs::Request& request) {
  using namespace uverbs;
  if (std::holds_alternative<AllocateDomain>(request)) return ObjectKind::protection_domain;
  if (std::holds_alternative<OpenXrcDomain>(request)) return ObjectKind::xrc_domain;
  if (std::holds_alternative<AllocateWindow>(request)) return ObjectKind::window;
  if (std::holds_alternative<CreateAddress>(request)) return ObjectKind::address_handle;
  if (std::holds_alternative<OpenQp>(request) || std::holds_alternative<CreateRssQp>(request)) {
    return ObjectKind::queue_pair;
  }
  return std::nullopt;
}

/// A queue of one entry is how programs ask for none.
std::uint32_t real_depth(std::uint32_t asked) { return asked > 1 ? asked : 0; }

adapter::StrictState& strict_state(const engine::Engine& engine) {
  return engine.site().fabric.state().strict;
}

}  // namespace

Sanitizer::Sanitizer(Session& session, heapwatch::Watch& watch)
    : session_(session),
      engine_(session.engine()),
      checks_(strict_state(engine_).checks),
      watch_(watch),
      regions_(strict_state(engine_).losses[ProcessTable::slot_of(engine_.site().locker.self)]),
      reporter_(session),
      buffers_(*engine_.site().spaces.find(engine_.site().locker.self)),
      pacer_(engine_, checks_, [this](ShadowQp& qp) { check_before_sending(qp); }),
      chance_(engine_.site().fabric.state().seed) {}

void Sanitizer::after(const Call& call) {
  using namespace uverbs;
  const std::lock_guard lock(mutex_);
  const uverbs::Request& request = call.command.request;
  if (const auto kind = plain_kind_made_by(request)) {
    remember(call, *kind, handle_in(call));
  } else if (std::holds_alternative<CreateFlow>(request)) {
    remember(call, ObjectKind::flow,
             Handle{response_to<ib_uverbs_create_flow_resp>(call).flow_handle});
  } else if (const auto* region = std::get_if<RegisterRegion>(&request)) {
    add_region(call, *region);
  } else if (const auto* cq = std::get_if<CreateCq>(&request)) {
    add_cq(call, *cq);
  } else if (const auto* resize = std::get_if<ResizeCq>(&request)) {
    if (ShadowCq* resized = find(cqs_, resize->cq)) resized->asked_entries = resize->entries;
    const auto object = objects_.find({ObjectKind::completion_queue, resize->cq});
    if (object != objects_.end()) lock_queue(object->second, queue_bytes_of(call));
  } else if (const auto* query = std::get_if<QueryQp>(&request)) {
    if (ShadowQp* queried = find(qps_, query->qp)) queried->knows_inline_limit = true;
  } else if (const auto* srq = std::get_if<CreateSrq>(&request)) {
    add_srq(call, *srq);
  } else if (const auto* qp = std::get_if<CreateQp>(&request)) {
    add_qp(call, *qp);
  } else if (const auto* destroy = std::get_if<Destroy>(&request)) {
    const auto object = objects_.find({destroy->kind, destroy->handle});
    if (object != objects_.end()) remove(object);
  } else if (const auto* change = std::get_if<ChangeRegion>(&request)) {
    const auto object = objects_.find({ObjectKind::region, change->region});
    if (object == objects_.end() || !change->translation || object->second.pinned.empty()) return;
    unpin(object->second);
    pin(object->second, *change->translation);
  } else if (const auto* modify = std::get_if<ModifyQp>(&request)) {
    ShadowQp* shadow = find(qps_, modify->qp);
    if (shadow == nullptr || modify->change.state != QpState::reset) return;
    drop(shadow->sends);
    drop(shadow->own_receives.requests);
    shadow->next_index = shadow->last_fence = shadow->reported_rnrs = 0;
    shadow->compared_roce_versions = false;
    shadow->own_receives.kept_deep->store(false);
  }
}

Sanitizer::Object& Sanitizer::remember(const Call& call, ObjectKind kind, Handle handle) {
  Object& object = objects_[{kind, handle}] = {
      .file = call.file, .adapter = call.adapter.index, .site = call.site};
  lock_queue(object, queue_bytes_of(call));
  return object;
}

void Sanitizer::lock_queue(Object& queue, std::uint64_t bytes) {
  queue_bytes_ += bytes - std::exchange(queue.queue_bytes, bytes);
}

void Sanitizer::add_region(const Call& call, const uverbs::RegisterRegion& request) {
  Object& region = remember(call, ObjectKind::region, handle_in(call));
  region.number = response_to<ib_uverbs_reg_mr_resp>(call).lkey;
  region.internal =
      engine_.model_of(call.adapter)
          .registers_ring(request.translation.iova, request.access, call.command.data);
  if (!allows(request.access, Access::on_demand)) pin(region, request.translation);
}

void Sanitizer::pin(Object& region, const adapter::Translation& translation) {
  const AddressRange bytes{translation.address, translation.address + translation.length};
  region.pinned = {page_floor(bytes.begin), page_ceil(bytes.end)};
  pinned_bytes_ += region.pinned.size();
  if (checks(Check::lost_memory)) {
    regions_.add(region.adapter, Lkey{region.number}, bytes, watch_.epoch++);
  }
}

void Sanitizer::unpin(Object& region) {
  pinned_bytes_ -= std::exchange(region.pinned, {}).size();
  regions_.remove(region.adapter, Lkey{region.number});
}

void Sanitizer::add_cq(const Call& call, const uverbs::CreateCq& request) {
  const Handle handle = handle_in(call);
  const std::uint32_t number = adapter::number_in(handle);
  remember(call, ObjectKind::completion_queue, handle).number = number;
  if (request.user_handle == 0) return;
  cqs_.emplace(handle,
               ShadowCq{call.adapter, call.adapter.cq(adapter::Cqn{number}), number, call.site});
}

void Sanitizer::note_cq_size(Handle handle, std::uint32_t entries) {
  const std::lock_guard lock(mutex_);
  if (ShadowCq* cq = find(cqs_, handle)) cq->asked_entries = entries;
}

void Sanitizer::add_srq(const Call& call, const uverbs::CreateSrq& request) {
  const Handle handle = handle_in(call);
  const std::uint32_t number = response_to<ib_uverbs_create_srq_resp>(call).srqn;
  remember(call, ObjectKind::shared_receive_queue, handle).number = number;
  ShadowReceives& srq = srqs_[handle];
  // A provider that keeps spare entries has rounded too, so this is the least that it was asked
  // for.
  const auto layout = engine_.model_of(call.adapter)
                          .srq_layout(request.requests, request.segments, call.command.data);
  srq.asked_depth = layout && layout->spare != 0 ? layout->spare / 2 : request.requests;
  srq.kept_deep = &call.adapter.srq(Srqn{number}).kept_deep;
  srq.adapter = call.adapter.index;
  if (request.xrc) feed(request.xrc->cq, 0, &srq);
}

ShadowCq* Sanitizer::feed(Handle handle, std::uint32_t send_depth, ShadowReceives* receives) {
  ShadowCq* cq = find(cqs_, handle);
  if (cq == nullptr) return nullptr;
  cq->send_depth += real_depth(send_depth);
  if (receives != nullptr && cq->receive_queues[receives]++ == 0) {
    cq->receive_depth += real_depth(receives->asked_depth);
  }
  return cq;
}

void Sanitizer::add_qp(const Call& call, const uverbs::CreateQp& request) {
  const Handle handle = handle_in(call);
  const Qpn number{response_to<ib_uverbs_create_qp_resp>(call).qpn};
  remember(call, ObjectKind::queue_pair, handle).number = raw(number);
  const adapter::QpShape& shape = request.shape;
  if (!shape.has_send_queue()) return;

  ShadowQp& qp =
      qps_.try_emplace(handle, call.adapter, number, Chance(chance_.next())).first->second;
  qps_by_number_[{call.adapter.index, number}] = &qp;
  qp.asked_depth = shape.capacity.send_requests;
  qp.knows_inline_limit = shape.capacity.inline_bytes != 0;
  qp.own_receives.asked_depth = shape.capacity.receive_requests;
  qp.own_receives.kept_deep = &qp.record.receiving.kept_deep;
  qp.own_receives.kept_deep->store(false);
  qp.own_receives.adapter = call.adapter.index;
  if (shape.has_receive_queue()) qp.receives = &qp.own_receives;
  if (shape.shared_receives) qp.receives = find(srqs_, request.srq);

  qp.send_cq = feed(request.send_cq, qp.asked_depth, nullptr);
  if (qp.send_cq != nullptr) qp.send_cq->qps.push_back(&qp);
  if (qp.receives != nullptr) qp.receive_cq = feed(request.receive_cq, 0, qp.receives);
  for (ShadowCq* cq : {qp.send_cq, qp.receive_cq}) {
    if (cq == nullptr) continue;
    cq->serves_connections = cq->serves_connections || is_connected(shape.type);
    check_cq_size(call, *cq, qp);
  }
}

void Sanitizer::drop(Requests& requests) {
  for (const Request& request : requests) buffers_.remove(request);
  requests.clear();
}

void Sanitizer::remove_qp(ShadowQp& qp) {
  pacer_.forget(qp);
  sending_.erase(&qp);
  qps_by_number_.erase({qp.adapter.index, qp.number});
  drop(qp.sends);
  drop(qp.own_receives.requests);
  if (qp.send_cq != nullptr) {
    std::erase(qp.send_cq->qps, &qp);
    qp.send_cq->send_depth -= real_depth(qp.asked_depth);
  }
  if (qp.receive_cq != nullptr && --qp.receive_cq->receive_queues[qp.receives] == 0) {
    qp.receive_cq->receive_queues.erase(qp.receives);
    qp.receive_cq->receive_depth -= real_depth(qp.receives->asked_depth);
  }
}

void Sanitizer::remove(Objects::iterator object) {
  const auto [kind, handle] = object->first;
  if (kind == ObjectKind::region) {
    unpin(object->second);
  } else if (kind == ObjectKind::completion_queue) {
    cqs_.erase(handle);
  } else if (ShadowQp* qp = kind == ObjectKind::queue_pair ? find(qps_, handle) : nullptr) {
    remove_qp(*qp);
    qps_.erase(handle);
  } else if (auto* srq = kind == ObjectKind::shared_receive_queue ? find(srqs_, handle) : nullptr) {
    drop(srq->requests);
    // Only an XRC SRQ is still among a CQ's queues.
    for (auto& [id, cq] : cqs_) {
      if (cq.receive_queues.erase(srq) != 0) cq.receive_depth -= real_depth(srq->asked_depth);
    }
    srqs_.erase(handle);
  }
  lock_queue(object->second, 0);
  objects_.erase(object);
}

/// Its last chance to be checked, and it counts as left behind.
void Sanitizer::abandon(Objects::iterator object) {
  const auto [kind, handle] = object->first;
  if (ShadowQp* qp = kind == ObjectKind::queue_pair ? find(qps_, handle) : nullptr) check_rnr(*qp);
  if (ShadowCq* cq = kind == ObjectKind::completion_queue ? find(cqs_, handle) : nullptr) {
    check_overrun(*cq);
  }
  if (object->second.internal || !checks(Check::leaks)) return;
  Leak& leak = leaks_[{kind, object->second.site}];
  if (leak.count++ == 0) leak.first_number = object->second.number;
}

void Sanitizer::forget(control::FileId file) {
  const std::lock_guard lock(mutex_);
  std::vector<Objects::iterator> closing;
  for (auto at = objects_.begin(); at != objects_.end(); ++at) {
    if (at->second.file == file) closing.push_back(at);
  }
  if (!closing.empty()) pacer_.finish_all();
  // QPs come after the queues that they use.
  std::ranges::reverse(closing);
  for (const auto object : closing) {
    abandon(object);
    remove(object);
  }
}

void Sanitizer::report_leaks() {
  constexpr std::size_t most_groups = 7;
  if (leaks_.empty()) return;
  reporter_.report(Severity::warning, Check::leaks, {}, [&] {
    std::uint64_t total = 0;
    std::uint64_t unlisted = 0;
    std::size_t groups = 0;
    std::string list;
    for (auto at = leaks_.rbegin(); at != leaks_.rend(); ++at) {
      const auto& [kind, site] = at->first;
      const auto [count, number] = at->second;
      total += count;
      if (++groups > most_groups) {
        unlisted += count;
        continue;
      }
      list += "\n" + count_of(count, explain::name_of(kind));
      if (number != 0) {
        list += std::string(kind == ObjectKind::region ? " (lkey " : " (") + hex(number) +
                (count > 1 ? ", ...)" : ")");
      }
      list += ", created at:" + site.backtrace();
    }
    if (unlisted != 0) list += "\nand " + std::to_string(unlisted) + " more";
    return "the program exits with " + count_of(total, "object") + " that it has not destroyed" +
           list;
  });
}

void Sanitizer::exiting() {
  // This may be a signal handler that has interrupted the lock's holder, or the child of a vfork.
  const Instant give_up = monotonic_now() + std::chrono::seconds(1);
  if (!is_own() || !Session::owned_by_this_process()) return;
  std::unique_lock lock(mutex_, std::defer_lock);
  while (!lock.try_lock()) {
    if (monotonic_now() > give_up) {
      return explanations::say("strict mode's checks at exit were skipped: a verb was interrupted");
    }
    ::sched_yield();
  }
  pacer_.finish_all();
  for (auto at = objects_.begin(); at != objects_.end(); ++at) abandon(at);
  report_leaks();
}

void Sanitizer::freeing(std::uint64_t begin, std::uint64_t end) {
  if (is_own()) regions_.lose(adapter::Loss::Kind::freed, {begin, end}, UINT64_MAX);
}

void Sanitizer::allocated(std::uint64_t begin, std::uint64_t end) {
  if (is_own()) regions_.regain({begin, end});
}

void Sanitizer::unmapped(std::uint64_t begin, std::uint64_t end, std::uint64_t epoch) {
  if (!is_own()) return;
  regions_.lose(adapter::Loss::Kind::unmapped, {page_floor(begin), page_ceil(end)}, epoch);
}

}  // namespace softhca::preload::strict
