// What the interposer knows of an ibv_context, and what its own files share.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>

#include "adapter/context.hpp"
#include "base/placement.hpp"
#include "fabric/faults/spec.hpp"
#include "preload/interposer/by_address.hpp"
#include "preload/session.hpp"

namespace softhca::preload::interposer {

struct Context {
  /// False in the child of a fork, until it makes a CQ of its own here. Each wrapper asks before it
  /// calls the provider, since that is when a child which no fork handler saw gets its own queues.
  [[nodiscard]] bool is_own() const {
    return Session::current() == session.load(std::memory_order_acquire);
  }

  // These three need `is_own`.
  [[nodiscard]] engine::Engine& engine() const {
    return session.load(std::memory_order_relaxed)->engine();
  }
  /// Null unless the QP is alive and this process's.
  [[nodiscard]] adapter::QpRecord* record_of(const ibv_qp& qp) const {
    const std::uint32_t number = qp.qp_num;
    adapter::QpRecord& record = adapter->qp(number);
    const bool alive = record.identity.load(std::memory_order_acquire) == number;
    return alive && record.owner == self ? &record : nullptr;
  }
  [[nodiscard]] adapter::CqRecord* record_of(const ibv_cq& cq) const {
    adapter::CqRecord& record =
        adapter->cq(adapter::Cqn{adapter::number_in(adapter::Handle{cq.handle})});
    return record.user_handle == address_of(&cq) && record.owner == self ? &record : nullptr;
  }

  std::atomic<Session*> session;
  adapter::AdapterState* adapter;
  const adapter::Model* model;
  ProcessId self;
  control::FileId file;
  /// The device file, if the provider rings by writing a command to it, or else -1.
  int doorbell_file;
  /// Its posts and polls pass strict mode and the `fail` faults.
  bool checked;

  // The provider's calls.
  ibv_context_ops provider;
  decltype(verbs_context::create_qp_ex) create_qp_ex;
  decltype(verbs_context::create_cq_ex) create_cq_ex;
  decltype(verbs_context::create_srq_ex) create_srq_ex;
  decltype(verbs_context::alloc_parent_domain) alloc_parent_domain;
};

extern ByAddress<Context> contexts;

/// The errno with which a fault fails the call, or 0.
int injected_error(const ibv_context* owner, fabric::Verb verb, std::optional<Qpn> qp = {});

/// With the session's mutex held.
void wrap_context(ibv_context& context, Session& session, const OpenFile& file);
/// Replaces the creations that verbs.h makes through the context, and not through a symbol.
void wrap_creations(ibv_context& context, Context& state);

/// While a CQ is being created. The provider fills its calls in afterwards, if it is extended.
void clear_extended_cq(ibv_cq_ex& cq);
/// Does nothing to a plain CQ, or to one that is wrapped.
void wrap_extended_cq(ibv_cq_ex& cq, const adapter::CqRecord& record,
                      const adapter::Limits& limits);
/// The same for a QP.
void wrap_extended_qp(ibv_qp_ex& qp);

}  // namespace softhca::preload::interposer
