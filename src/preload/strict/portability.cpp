// What works on some adapters and not on others. A program may know its adapter, so these warn.
#include "preload/strict/sanitizer.hpp"
#include "preload/strict/words.hpp"

namespace softhca::preload::strict {
namespace {

/// Null unless the QP is on RoCE.
const GidEntry* roce_source_of(adapter::AdapterState& adapter, const adapter::QpRecord& qp) {
  const Address& address = qp.path().address;
  const adapter::PortRecord& port = adapter.port(address.port);
  if (!address.global || port.link_layer != LinkLayer::ethernet) return nullptr;
  const GidEntry& row = port.gids[address.global->source_gid_index % port.gids.size()];
  return row.gid.empty() ? nullptr : &row;
}

std::string roce_version_of(const GidEntry& row) {
  return row.type == GidType::roce_v1 ? "RoCE v1" : "RoCE v2";
}

}  // namespace

void Sanitizer::check_inline(const ShadowQp& qp, const Request& request) {
  if (!checks(Check::portability) || !request.inlined || request.buffers.empty() ||
      qp.knows_inline_limit) {
    return;
  }
  reporter_.report(Severity::warning, Check::portability, request.site, [&] {
    return request.title() +
           " has inline data, and the QP was created with max_inline_data 0"
           "\nsome adapters grant room that nobody asked for, and others refuse the post"
           "\nask for it in cap.max_inline_data" +
           request.origin();
  });
}

void Sanitizer::check_roce_versions(ShadowQp& qp, const engine::Peer& peer,
                                    const Request& request) {
  if (!checks(Check::portability) || std::exchange(qp.compared_roce_versions, true)) return;
  const GidEntry* own = roce_source_of(qp.adapter, qp.record);
  const GidEntry* theirs = roce_source_of(peer.adapter, peer.qp);
  if (own == nullptr || theirs == nullptr || own->type == theirs->type) return;
  reporter_.report(Severity::warning, Check::portability, request.site, [&] {
    return qp.name() + " speaks " + roce_version_of(*own) + ", and its peer, QP " +
           hex(raw(qp.record.destination)) + ", " + roce_version_of(*theirs) +
           "\nsome adapters take either version, and others drop the packets"
           "\ngive both ends an sgid_index of the same type" +
           request.origin();
  });
}

void Sanitizer::check_reset(const Call& call, const ShadowQp& qp) {
  if (!checks(Check::portability) || qp.record.connection.state.load() == QpState::error) return;
  const auto sends = std::ranges::count(qp.sends, true, &Request::signaled);
  const std::size_t receives = qp.own_receives.requests.size();
  if (sends == 0 && receives == 0) return;
  reporter_.report(Severity::warning, Check::portability, call.site, [&] {
    return qp.name() + " was moved to RESET with " + count_of(sends, "signalled send") + " and " +
           count_of(receives, "receive") +
           " outstanding\nRESET discards them; some adapters leave completions for them, and "
           "others none"
           "\nmove the QP to IBV_QPS_ERR and poll its completions first\ncalled at:" +
           call.site.backtrace();
  });
}

}  // namespace softhca::preload::strict
