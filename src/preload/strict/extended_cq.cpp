// The calls of an ibv_cq_ex.
#include "preload/strict/wrappers.hpp"

namespace softhca::preload::strict {
namespace {

struct CqCalls {
  ibv_cq_ex next;
  /// Of the completion in hand, if its fields are to be poisoned.
  std::optional<int> junk;
};

constinit Replaced<CqCalls> cqs;

void hand_over(ibv_cq_ex* cq, CqCalls& calls) {
  calls.junk.reset();
  Sanitizer* sanitizer = Sanitizer::current();
  if (sanitizer == nullptr) return;
  const int saved = errno;
  const ibv_cq_ex& next = calls.next;
  Polled polled{cq->wr_id, static_cast<Status>(cq->status)};
  if (next.read_qp_num != nullptr) polled.qp = Qpn{next.read_qp_num(cq)};
  if (cq->status == IBV_WC_SUCCESS) {
    describe_success(
        polled, next.read_opcode(cq),
        next.read_byte_len != nullptr ? std::optional(next.read_byte_len(cq)) : std::nullopt);
  }
  sanitizer->completed(Handle{cq->handle}, {&polled, 1});
  if (cq->status != IBV_WC_SUCCESS && sanitizer->checks(Check::error_fields)) {
    calls.junk = junk_byte(polled.is_receive);
  }
  errno = saved;
}

void finish_poll(const ibv_cq_ex* cq, bool found) {
  const int saved = errno;
  if (Sanitizer* sanitizer = Sanitizer::current()) sanitizer->polled(Handle{cq->handle}, found);
  errno = saved;
}

int start_poll(ibv_cq_ex* cq, ibv_poll_cq_attr* attributes) {
  CqCalls& calls = cqs.of(cq);
  const int result = calls.next.start_poll(cq, attributes);
  if (result == 0) {
    hand_over(cq, calls);
  } else {
    finish_poll(cq, false);
  }
  return result;
}

int next_poll(ibv_cq_ex* cq) {
  CqCalls& calls = cqs.of(cq);
  const int result = calls.next.next_poll(cq);
  if (result == 0) hand_over(cq, calls);
  return result;
}

void end_poll(ibv_cq_ex* cq) {
  cqs.of(cq).next.end_poll(cq);
  finish_poll(cq, true);
}

template <auto Reader>
auto read_field(ibv_cq_ex* cq) {
  const CqCalls& calls = cqs.of(cq);
  decltype((cq->*Reader)(cq)) junk{};
  if (!calls.junk) return (calls.next.*Reader)(cq);
  std::memset(&junk, *calls.junk, sizeof junk);
  return junk;
}

/// The fields that a failed completion lacks.
template <auto... Readers>
struct Fields {
  static void clear(ibv_cq_ex& cq) { ((cq.*Readers = nullptr), ...); }
  static void wrap(ibv_cq_ex& cq) {
    ((cq.*Readers = cq.*Readers != nullptr ? read_field<Readers> : nullptr), ...);
  }
};
using UndefinedFields =
    Fields<&ibv_cq_ex::read_opcode, &ibv_cq_ex::read_byte_len, &ibv_cq_ex::read_imm_data,
           &ibv_cq_ex::read_src_qp, &ibv_cq_ex::read_wc_flags, &ibv_cq_ex::read_slid,
           &ibv_cq_ex::read_sl, &ibv_cq_ex::read_dlid_path_bits>;

ibv_cq_ex& cq_at(std::uint64_t address) {
  return *reinterpret_cast<ibv_cq_ex*>(pointer_to(address));
}

}  // namespace

void clear_extended_calls(std::uint64_t cq) {
  cq_at(cq).start_poll = nullptr;
  cq_at(cq).read_qp_num = nullptr;
  UndefinedFields::clear(cq_at(cq));
}

void wrap_extended_cq(std::uint64_t cq) {
  ibv_cq_ex& extended = cq_at(cq);
  if (extended.start_poll == nullptr) return;
  cqs.of(&extended) = {extended};
  extended.start_poll = start_poll;
  extended.next_poll = next_poll;
  extended.end_poll = end_poll;
  UndefinedFields::wrap(extended);
}

}  // namespace softhca::preload::strict
