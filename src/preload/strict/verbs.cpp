#include "preload/strict/verbs.hpp"

#include "abi/uverbs/opcodes.hpp"
#include "preload/strict/sanitizer.hpp"

namespace softhca::preload::strict {
namespace {

/// More than any queue holds, in case a list has no end.
constexpr std::size_t longest_list = 1 << 17;

Request send_request(std::uint64_t id, ibv_wr_opcode opcode, unsigned flags, const CallSite& site) {
  Request request{
      {.id = id, .opcode = uverbs::opcode_of(opcode).value_or(Opcode::no_op), .site = site}};
  // Its list, if it has one, is a length and no buffer.
  if (request.opcode == Opcode::flush) request.opcode = Opcode::no_op;
  if (transport::traits(request.opcode).fetches) request.role = Role::fetch_target;
  request.signaled = (flags & IBV_SEND_SIGNALED) != 0;
  request.fenced = (flags & IBV_SEND_FENCE) != 0;
  request.inlined = (flags & IBV_SEND_INLINE) != 0 && request.role == Role::source;
  return request;
}

void add_buffers(Request& request, const ibv_sge* list, std::size_t count) {
  // The provider refuses a longer list without reading it.
  if (list == nullptr || count > transport::max_segments) return;
  for (const ibv_sge& entry : std::span(list, count)) {
    if (entry.length != 0)
      request.buffers.push_back({{entry.addr, entry.length, Lkey{entry.lkey}}});
  }
}

/// After its buffers.
void aim(Request& request, std::uint32_t rkey, std::uint64_t address) {
  request.rkey = Rkey{rkey};
  request.remote = {address, address};
  for (const Buffer& buffer : request.buffers) request.remote.end += buffer.segment.length;
}

Request request_of(const ibv_send_wr& posted, const CallSite& site) {
  Request request = send_request(posted.wr_id, posted.opcode, posted.send_flags, site);
  const transport::OpcodeTraits& kind = transport::traits(request.opcode);
  if (kind.local() || request.opcode == Opcode::atomic_write) return request;
  add_buffers(request, posted.sg_list, posted.num_sge);
  if (kind.sends) request.address_handle = posted.wr.ud.ah;
  if (transport::is_atomic(request.opcode)) {
    aim(request, posted.wr.atomic.rkey, posted.wr.atomic.remote_addr);
  } else if (!kind.sends) {
    aim(request, posted.wr.rdma.rkey, posted.wr.rdma.remote_addr);
  }
  return request;
}

Request request_of(const ibv_recv_wr& posted, const CallSite& site) {
  Request request{{.id = posted.wr_id, .role = Role::receive_target, .site = site}};
  add_buffers(request, posted.sg_list, posted.num_sge);
  return request;
}

/// Hands `batch` to the sanitizer by `through(sanitizer, batch, post)`. After a refusal, `taken`
/// says how many requests were posted all the same.
template <class Through, class Taken>
int post_through(Requests batch, const PostCall& post, Through through, Taken taken) {
  Sanitizer* sanitizer = Sanitizer::current();
  if (sanitizer == nullptr) return post();
  const std::size_t count = batch.size();
  int result = 0;
  int error = errno;
  through(*sanitizer, std::move(batch), [&]() -> std::size_t {
    errno = error;
    result = post();
    error = errno;
    return result == 0 ? count : taken(count);
  });
  errno = error;
  return result;
}

template <class Posted, class Through>
int post_list_through(Posted* list, Posted** bad, const PostCall& post, Through through) {
  const CallSite site = CallSite::here();
  Requests batch;
  for (const Posted* at = list; at != nullptr && batch.size() < longest_list; at = at->next) {
    batch.push_back(request_of(*at, site));
  }
  return post_through(std::move(batch), post, through, [&](std::size_t count) -> std::size_t {
    const Posted* at = list;
    for (std::size_t taken = 0; bad != nullptr && taken < count; ++taken, at = at->next) {
      if (at == *bad) return taken;
    }
    return 0;
  });
}

auto as_sends(const ibv_qp& qp, Sanitizer::Serialised serialised) {
  return [handle = Handle{qp.handle}, serialised](Sanitizer& sanitizer, Requests batch,
                                                  const Sanitizer::Post& post) {
    sanitizer.post_sends(handle, std::move(batch), serialised, post);
  };
}

std::size_t none_of(std::size_t /*count*/) { return 0; }

/// For the fields that a failed completion lacks: it looks like a receive only if it is none.
constexpr int junk_byte(bool is_receive) { return is_receive ? 0x5a : 0xa5; }

void poison_fields(ibv_wc& completion, bool is_receive) {
  const ibv_wc kept = completion;
  std::memset(&completion, junk_byte(is_receive), sizeof completion);
  completion.wr_id = kept.wr_id;
  completion.status = kept.status;
  completion.qp_num = kept.qp_num;
  completion.vendor_err = kept.vendor_err;
}

/// `length` is its byte_len, if the CQ has that.
void describe_success(Polled& completion, ibv_wc_opcode opcode,
                      std::optional<std::uint32_t> length) {
  // So few bytes, if they were written to the receive's own buffer, could pass for its poison.
  constexpr std::uint32_t least_telling = 4;
  completion.is_receive = (opcode & IBV_WC_RECV) != 0;
  if (opcode != IBV_WC_RECV_RDMA_WITH_IMM) {
    completion.filled = length;
  } else if (length == 0U || length >= least_telling) {
    completion.filled = 0;
  }
}

void hand_over_all(Sanitizer& sanitizer, Handle cq, std::span<ibv_wc> completions) {
  std::vector<Polled> polled;
  for (const ibv_wc& completion : completions) {
    polled.push_back(
        {completion.wr_id, static_cast<Status>(completion.status), Qpn{completion.qp_num}});
    if (completion.status == IBV_WC_SUCCESS) {
      describe_success(polled.back(), completion.opcode, completion.byte_len);
    } else if (completion.status == IBV_WC_WR_FLUSH_ERR) {
      polled.back().filled = 0;
    }
  }
  sanitizer.completed(cq, polled);
  for (std::size_t i = 0; i < polled.size() && sanitizer.checks(Check::error_fields); ++i) {
    if (polled[i].status != Status::success) poison_fields(completions[i], polled[i].is_receive);
  }
}

}  // namespace

int post_list(ibv_qp* qp, ibv_send_wr* list, ibv_send_wr** bad, const PostCall& post) {
  return post_list_through(list, bad, post, as_sends(*qp, Sanitizer::Serialised::by_us));
}

int post_list(ibv_qp* qp, ibv_recv_wr* list, ibv_recv_wr** bad, const PostCall& post) {
  return post_list_through(list, bad, post,
                           [&](Sanitizer& sanitizer, Requests batch, const Sanitizer::Post& inner) {
                             sanitizer.post_receives(Handle{qp->handle}, std::move(batch), inner);
                           });
}

int post_list(ibv_srq* srq, ibv_recv_wr* list, ibv_recv_wr** bad, const PostCall& post) {
  return post_list_through(
      list, bad, post, [&](Sanitizer& sanitizer, Requests batch, const Sanitizer::Post& inner) {
        sanitizer.post_shared_receives(Handle{srq->handle}, std::move(batch), inner);
      });
}

int post_bind(ibv_qp* qp, const ibv_mw_bind& bind, const PostCall& post) {
  return post_through({send_request(bind.wr_id, IBV_WR_BIND_MW, bind.send_flags, CallSite::here())},
                      post, as_sends(*qp, Sanitizer::Serialised::by_us), none_of);
}

void begin_request(Requests& batch, const ibv_qp_ex& qp, ibv_wr_opcode opcode, std::uint32_t rkey,
                   std::uint64_t address) {
  aim(batch.emplace_back(send_request(qp.wr_id, opcode, qp.wr_flags, CallSite::here())), rkey,
      address);
}

void set_buffers(Request& request, const ibv_sge* list, std::size_t count, bool inlined) {
  request.inlined = inlined;
  add_buffers(request, list, count);
  if (!transport::traits(request.opcode).sends)
    aim(request, raw(request.rkey), request.remote.begin);
}

int post_batch(const ibv_qp_ex& qp, Requests batch, const PostCall& post) {
  return post_through(std::move(batch), post,
                      as_sends(qp.qp_base, Sanitizer::Serialised::by_provider), none_of);
}

void arming(const ibv_cq& cq) {
  if (Sanitizer* sanitizer = Sanitizer::current())
    sanitizer->arming(Handle{cq.handle}, CallSite::here());
}

void polled(const ibv_cq& cq, std::span<ibv_wc> completions) {
  if (Sanitizer* sanitizer = Sanitizer::current(); sanitizer != nullptr && !completions.empty()) {
    const int saved = errno;
    hand_over_all(*sanitizer, Handle{cq.handle}, completions);
    errno = saved;
  }
  end_poll(cq.handle, !completions.empty());
}

std::optional<int> hand_over(ibv_cq_ex* cq, const ibv_cq_ex& provider) {
  Sanitizer* sanitizer = Sanitizer::current();
  if (sanitizer == nullptr) return std::nullopt;
  const int saved = errno;
  Polled completion{cq->wr_id, static_cast<Status>(cq->status)};
  if (provider.read_qp_num != nullptr) completion.qp = Qpn{provider.read_qp_num(cq)};
  if (cq->status == IBV_WC_SUCCESS) {
    describe_success(completion, provider.read_opcode(cq),
                     provider.read_byte_len != nullptr ? std::optional(provider.read_byte_len(cq))
                                                       : std::nullopt);
  }
  sanitizer->completed(Handle{cq->handle}, {&completion, 1});
  errno = saved;
  if (cq->status == IBV_WC_SUCCESS || !sanitizer->checks(Check::error_fields)) return std::nullopt;
  return junk_byte(completion.is_receive);
}

void end_poll(std::uint32_t cq_handle, bool found) {
  const int saved = errno;
  if (Sanitizer* sanitizer = Sanitizer::current()) sanitizer->polled(Handle{cq_handle}, found);
  errno = saved;
}

}  // namespace softhca::preload::strict
