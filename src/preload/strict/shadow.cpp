#include "preload/strict/shadow.hpp"

#include "diagnose/reasons/names.hpp"
#include "preload/strict/words.hpp"

namespace softhca::preload::strict {
namespace {

/// Programs often put a pointer there.
constexpr std::uint64_t largest_decimal_id = 1 << 20;

}  // namespace

std::string Posted::title() const {
  const std::string_view what = role == Role::receive_target      ? "receive"
                                : transport::traits(opcode).sends ? "send"
                                                                  : explain::operation_name(opcode);
  const std::string wr_id = id <= largest_decimal_id ? std::to_string(id) : hex(id);
  return std::string(what) + (direct ? " (direct verbs) on " : " (wr_id " + wr_id + ") on ") +
         (qp_number != Qpn{} ? "QP " + hex(raw(qp_number)) : "an SRQ");
}

std::string Posted::origin() const {
  return (direct ? "\nposted before:" : "\nposted at:") + site.backtrace();
}

std::string ShadowQp::name() const { return "QP " + hex(raw(number)); }

bool ShadowQp::has_begun(const Request& request) const {
  return precedes(request.index, load_shared(record.sending.state.unbegun));
}

bool ShadowQp::is_unacknowledged(const Request& request) const {
  transport::RequesterState& state = record.sending.state;
  return !has_begun(request) ||
         (!precedes(request.index, load_shared(state.oldest)) &&
          load_shared(state.unacknowledged_psn) != load_shared(state.unsent_psn));
}

std::uint32_t ShadowQp::arrivals() const {
  const std::uint32_t messages = load_shared(record.receiving.state.message_count);
  return receives == &own_receives ? messages - record.receiving.hold.load().position : messages;
}

}  // namespace softhca::preload::strict
