// What a command may do wrong.
#include <sys/resource.h>

#include "preload/obstacles.hpp"
#include "preload/strict/sanitizer.hpp"
#include "preload/strict/words.hpp"

namespace softhca::preload::strict {
namespace {

/// What Linux gives a machine that nobody has set up for RDMA.
constexpr std::uint64_t default_locked_memory = 8U << 20;

std::string in_kib(std::uint64_t bytes) { return std::to_string(bytes / 1024) + " KiB"; }

/// 0 for a region that will be refused anyway.
std::uint64_t pages_of(const adapter::Translation& translation) {
  if (!adapter::Region::check(translation)) return 0;
  return page_ceil(translation.address + translation.length) - page_floor(translation.address);
}

const char* queue_verb_of(const uverbs::Request& request) {
  if (std::holds_alternative<uverbs::CreateCq>(request)) return "ibv_create_cq";
  return std::holds_alternative<uverbs::CreateQp>(request) ? "ibv_create_qp" : "ibv_create_srq";
}

bool uses_key(const Request& request, std::uint8_t adapter, Lkey key) {
  return request.adapter == adapter &&
         std::ranges::any_of(request.buffers,
                             [&](const Buffer& buffer) { return buffer.segment.key == key; });
}

}  // namespace

Result<> Sanitizer::before(const Call& call) {
  using namespace uverbs;
  const std::lock_guard lock(mutex_);
  const uverbs::Request& request = call.command.request;
  const auto region_at = [&](Handle handle) {
    const auto found = objects_.find({ObjectKind::region, handle});
    return found != objects_.end() ? &found->second : nullptr;
  };
  // Hardware would have sent what was posted by now.
  const auto catch_up = [&](Handle handle) {
    ShadowQp* qp = find(qps_, handle);
    if (qp == nullptr) return;
    pacer_.finish(*qp);
    check_rnr(*qp);
  };

  SOFTHCA_TRY(check_obstacles(call));
  const auto* destroy = std::get_if<Destroy>(&request);
  // A firmware command may be about any QP.
  if (std::holds_alternative<CallModel>(request) || std::holds_alternative<ModifyQp>(request) ||
      (destroy != nullptr && destroy->kind != ObjectKind::region)) {
    for (auto& [record, qp] : direct_qps_) pacer_.finish(qp);
  }
  forget_finished_direct_posts();
  if (const auto* region = std::get_if<RegisterRegion>(&request)) {
    if (allows(region->access, Access::on_demand)) return {};
    return check_locked_memory(call, "ibv_reg_mr", pages_of(region->translation), 0);
  }
  if (const auto* change = std::get_if<ChangeRegion>(&request)) {
    const Object* region = region_at(change->region);
    if (region == nullptr || !change->translation || region->pinned.empty()) return {};
    check_deregistration(call, *region);
    return check_locked_memory(call, "ibv_rereg_mr", pages_of(*change->translation),
                               region->pinned.size());
  }
  if (const std::uint64_t bytes = queue_bytes_of(call)) {
    // The old ring stays until the new one is in use.
    const bool resizes = std::holds_alternative<ResizeCq>(request);
    return check_locked_memory(call, resizes ? "ibv_resize_cq" : queue_verb_of(request), bytes, 0);
  }
  if (const auto* modify = std::get_if<ModifyQp>(&request)) {
    const ShadowQp* qp = find(qps_, modify->qp);
    if (qp != nullptr && modify->change.state == QpState::reset) check_reset(call, *qp);
    catch_up(modify->qp);
    return check_path(call, *modify);
  }
  if (destroy == nullptr) return {};
  if (destroy->kind == ObjectKind::queue_pair) {
    catch_up(destroy->handle);
  } else if (destroy->kind == ObjectKind::completion_queue) {
    if (const ShadowCq* cq = find(cqs_, destroy->handle)) check_overrun(*cq);
  } else if (destroy->kind == ObjectKind::region) {
    if (const Object* region = region_at(destroy->handle)) check_deregistration(call, *region);
  }
  return {};
}

/// Not of rings that the kernel allocates, or that the provider registers as regions.
std::uint64_t Sanitizer::queue_bytes_of(const Call& call) const {
  const adapter::Model& model = engine_.model_of(call.adapter);
  if (model.identity().allocates_queues) return 0;
  const uverbs::Request& request = call.command.request;
  const ByteView data = call.command.data;
  const auto of_ring = [](const auto& layout) -> std::uint64_t {
    return layout && !layout->region ? page_ceil(layout->ring.entry_range().size()) : 0;
  };
  if (const auto* cq = std::get_if<uverbs::CreateCq>(&request)) {
    return of_ring(model.cq_layout(cq->entries, data));
  }
  if (const auto* cq = std::get_if<uverbs::ResizeCq>(&request)) {
    return of_ring(model.resized_cq_layout(cq->entries, data));
  }
  if (const auto* srq = std::get_if<uverbs::CreateSrq>(&request)) {
    return of_ring(model.srq_layout(srq->requests, srq->segments, data));
  }
  const auto* qp = std::get_if<uverbs::CreateQp>(&request);
  if (qp == nullptr) return 0;
  const auto layout = model.qp_layout(qp->shape, data);
  if (!layout || layout->region) return 0;
  return page_ceil(layout->send.entry_range().size() + layout->receive.entry_range().size());
}

Result<> Sanitizer::check_locked_memory(const Call& call, const char* verb, std::uint64_t wanted,
                                        std::uint64_t replaced) {
  rlimit limit{};
  if (!checks(Check::memlock) || wanted == 0 || ::getrlimit(RLIMIT_MEMLOCK, &limit) != 0) return {};
  const std::uint64_t locked = pinned_bytes_ - replaced + queue_bytes_;
  if (wanted <= limit.rlim_cur - std::min(locked, limit.rlim_cur)) return {};

  const bool enforced = limit.rlim_cur != default_locked_memory ||
                        limit.rlim_max != default_locked_memory || checks(Check::default_memlock);
  reporter_.report(Severity::warning, Check::memlock, enforced ? call.site : CallSite{}, [&] {
    return (enforced ? verb + std::string(" failed with ENOMEM: it would pass RLIMIT_MEMLOCK")
                     : "on hardware, " + std::string(verb) +
                           " would fail with ENOMEM: it passes RLIMIT_MEMLOCK") +
           "\nit locks " + in_kib(wanted) + ", other regions lock " +
           in_kib(locked - queue_bytes_) +
           (queue_bytes_ != 0 ? ", other queues " + in_kib(queue_bytes_) : "") +
           ", and the limit is " + in_kib(limit.rlim_cur) + "; raise it with 'ulimit -l'" +
           (enforced ? ""
                     : "\nthat is Linux's default, which only --strict=default-memlock enforces") +
           "\ncalled at:" + call.site.backtrace();
  });
  if (enforced) return refuse(reasons::SystemError{ENOMEM});
  return {};
}

Result<> Sanitizer::check_obstacles(const Call& call) {
  std::vector<memory::Area> areas;
  const auto* region = std::get_if<uverbs::RegisterRegion>(&call.command.request);
  if (region != nullptr && !allows(region->access, Access::on_demand)) {
    const adapter::Translation& bytes = region->translation;
    areas = session_.map().areas_in({bytes.address, bytes.address + bytes.length});
  }
  const auto obstacle = obstacle_to(call.command.request, call.adapter, areas);
  if (!obstacle || !checks(obstacle->check)) return {};
  reporter_.finding(obstacle->check, call.site, [&] {
    return std::string(obstacle->text) + "\ncalled at:" + call.site.backtrace();
  });
  if (obstacle->error == 0) return {};
  return refuse(reasons::SystemError{obstacle->error});
}

Result<> Sanitizer::check_path(const Call& call, const uverbs::ModifyQp& request) {
  const std::optional<Address>& address = request.change.address;
  const auto qp = objects_.find({ObjectKind::queue_pair, request.qp});
  if (!checks(Check::lid) || qp == objects_.end() || !address || address->lid != Lid{} ||
      !address->global || !call.adapter.has_port(address->port) ||
      call.adapter.port(address->port).link_layer != LinkLayer::infiniband) {
    return {};
  }
  // On DC each request names its destination.
  if (is_dc(call.adapter.qp(qp->second.number).connection.parameters.type)) return {};
  reporter_.finding(Check::lid, call.site, [&] {
    return "ibv_modify_qp(QP " + hex(qp->second.number) +
           ") failed with EINVAL: its address has a GID and no LID\nport " +
           std::to_string(address->port) +
           " is InfiniBand, whose switches forward by LID: with dlid 0 no packet would arrive"
           "\nexchange the lid of ibv_query_port with the peer, and set ah_attr.dlid"
           "\ncalled at:" +
           call.site.backtrace();
  });
  return refuse(reasons::NoRoute{address->lid, address->global->destination});
}

void Sanitizer::check_deregistration(const Call& call, const Object& region) {
  if (!checks(Check::dereg)) return;
  const Lkey key{region.number};
  const memory::KeyEntry& entry = call.adapter.keys[memory::index_of_key(raw(key))];
  // A region with windows stays.
  if (entry.link.load() != 0) return;
  const AddressRange bytes{entry.address, entry.address + entry.length};
  const auto text = [&](const Request& request, const char* state, const char* advice) {
    return "a region was deregistered while " + request.title() + state + "\nthe region has lkey " +
           hex(raw(key)) + " and " + text_of(bytes) + "\n" + advice + request.origin() +
           "\nderegistered at:" + call.site.backtrace();
  };

  for (const Role role : {Role::source, Role::fetch_target}) {
    const Request* flying = buffers_.of(role).find(bytes, [&](const Request& request) {
      return uses_key(request, region.adapter, key) &&
             request.qp->record.connection.state.load() == QpState::rts &&
             request.qp->is_unacknowledged(request);
    });
    if (flying == nullptr) continue;
    reporter_.finding(Check::dereg, call.site, [&] {
      return text(*flying, " was in flight",
                  "poll its completion, or a later one of that QP, first");
    });
  }

  // A receive that stays posted harms nobody until a message comes.
  const Request* waiting = nullptr;
  buffers_.of(Role::receive_target).find(bytes, [&](Request& request) {
    if (!uses_key(request, region.adapter, key)) return false;
    request.deregistered_at = &*deregistrations_.insert(call.site).first;
    if (request.qp != nullptr && &request == &request.qp->own_receives.requests.back()) {
      waiting = &request;
    }
    return false;
  });
  if (waiting == nullptr || waiting->qp->record.connection.state.load() == QpState::error ||
      engine::receives_ready(engine_, call.adapter, waiting->qp->record).value_or(0) == 0) {
    return;
  }
  reporter_.report(Severity::warning, Check::dereg, call.site, [&] {
    return text(*waiting, " was still posted",
                "a message would now fail; destroy the QP, or move it to IBV_QPS_ERR, first");
  });
}

void Sanitizer::destroying_address(const void* handle, const CallSite& site) {
  if (!checks(Check::address_handle)) return;
  const std::lock_guard lock(mutex_);
  for (const ShadowQp* qp : sending_) {
    const transport::Connection& connection = qp->record.connection;
    if (!is_datagram(connection.parameters.type) || connection.state.load() != QpState::rts)
      continue;
    // As for its buffer: an unsignalled request is free once it has been read, and a reply tells
    // too.
    const auto request = std::ranges::find_if(qp->sends, [&](const Request& one) {
      return one.address_handle == handle && !one.settled &&
             (!qp->has_begun(one) || (one.signaled && !qp->in_doubt));
    });
    if (request == qp->sends.end()) continue;
    reporter_.finding(Check::address_handle, site, [&] {
      return "the address handle " + hex(address_of(handle)) + " was destroyed before " +
             request->title() +
             " had completed\nsome adapters copy the address at the post, and others look it up "
             "later and fail the send"
             "\npoll its completion, or a later one of that QP, first" +
             request->origin() + "\ndestroyed at:" + site.backtrace();
    });
  }
}

void Sanitizer::check_cq_size(const Call& call, const ShadowCq& cq, const ShadowQp& qp) {
  const std::uint32_t granted = cq.record.capacity;
  const std::uint32_t entries = std::min(cq.asked_entries, granted);
  if (!checks(Check::cq_size) || cq.send_depth + cq.receive_depth <= entries) return;
  reporter_.report(Severity::warning, Check::cq_size, cq.site, [&] {
    const std::string rounding =
        entries == granted ? "" : " (" + std::to_string(granted) + " on this adapter)";
    return "with " + qp.name() + ", the queues of CQ " + hex(cq.number) +
           " can outgrow it\nit holds " + count_of(entries, "completion") + rounding +
           ", and they hold " + count_of(cq.send_depth, "send") + " and " +
           count_of(cq.receive_depth, "receive") +
           "\nafter an error each request completes, signalled or not, and an overrun is fatal"
           "\nthe QP was created at:" +
           call.site.backtrace() + "\nthe CQ was created at:" + cq.site.backtrace();
  });
}

}  // namespace softhca::preload::strict
