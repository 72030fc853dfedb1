#include "preload/recording/recording.hpp"

#include <fcntl.h>
#include <rdma/rdma_user_cm.h>
#include <sys/stat.h>

#include "abi/control/recording.hpp"
#include "fabric/tap_state.hpp"
#include "preload/environment.hpp"
#include "preload/interposer/context.hpp"

namespace softhca::preload::recording {
namespace {

using control::TraceBuffer;
using control::TraceEvent;
using fabric::Figure;
using Kind = TraceEvent::Kind;

constinit TraceBuffer* trace = nullptr;
constinit fabric::ProcessTally* tally = nullptr;
constinit std::int32_t own_pid = 0;

TraceBuffer* map_trace_buffer() {
  const std::string_view path = kept_variable(control::trace_variable);
  const UniqueFd file = path.empty() ? UniqueFd() : open_file(path.data(), O_RDWR | O_NONBLOCK);
  struct stat about {};
  if (::syscall(SYS_fstat, file.get(), &about) != 0 || about.st_size != sizeof(TraceBuffer)) {
    return nullptr;
  }
  auto mapping = Mapping::of_file(file.get(), 0, sizeof(TraceBuffer));
  return mapping ? reinterpret_cast<TraceBuffer*>(mapping->release()) : nullptr;
}

TraceEvent event_at(Instant time, Kind kind, std::uint32_t qp, std::uint64_t value, unsigned code,
                    std::uint64_t length = 0) {
  return {.time = static_cast<std::uint64_t>(time.time_since_epoch().count()),
          .value = value,
          .length = static_cast<std::uint32_t>(std::min<std::uint64_t>(length, UINT32_MAX)),
          .pid = own_pid,
          .qp = qp,
          .code = static_cast<std::uint8_t>(code),
          .kind = kind};
}

void count(const Send& send) {
  const auto add = [&](Figure requests, Figure bytes) {
    tally->add(requests);
    tally->add(bytes, send.length);
  };
  switch (send.opcode) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM:
    case IBV_WR_SEND_WITH_INV:
    case IBV_WR_TSO: return add(Figure::sends, Figure::sent_bytes);
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM: return add(Figure::writes, Figure::written_bytes);
    case IBV_WR_RDMA_READ: return add(Figure::reads, Figure::read_bytes);
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD: return tally->add(Figure::atomics);
    default: return tally->add(Figure::other_requests);
  }
}

bool signals_all(const ibv_qp& qp) {
  const interposer::Context* context = interposer::contexts.find(qp.context);
  const adapter::QpRecord* record =
      context != nullptr && context->is_own() ? context->record_of(qp) : nullptr;
  return record != nullptr && record->connection.parameters.signal_all;
}

void posted_receives(Kind kind, std::uint32_t qp, const ibv_recv_wr* list, const ibv_recv_wr* end,
                     Instant began) {
  for (; list != end && list != nullptr; list = list->next) {
    tally->add(Figure::receives);
    if (began == Instant{}) continue;
    trace->work.add(
        event_at(began, kind, qp, list->wr_id, 0, length_of(list->sg_list, list->num_sge)));
  }
}

}  // namespace

bool start(Session& session) {
  const adapter::Site& site = session.engine().site();
  if (trace == nullptr) trace = map_trace_buffer();
  tally = &fabric::tap_state_of(site.fabric).tally_of(site.locker.self);
  own_pid = static_cast<std::int32_t>(::syscall(SYS_getpid));
  is_on = true;
  return trace != nullptr;
}

Instant time_for_work() {
  return trace != nullptr && !trace->work.overflowed() ? monotonic_now() : Instant{};
}

Instant time_for_verb() { return trace != nullptr ? monotonic_now() : Instant{}; }

std::uint64_t length_of(const ibv_sge* list, std::size_t count) {
  std::uint64_t length = 0;
  // The provider refuses a longer list without reading it.
  if (list == nullptr || count > transport::max_segments) return length;
  for (const ibv_sge& entry : std::span(list, count)) length += entry.length;
  return length;
}

void posted(const ibv_qp* qp, const Send& send, Instant began) {
  count(send);
  if (began == Instant{}) return;
  TraceEvent event = event_at(began, Kind::send, qp->qp_num, send.id, send.opcode, send.length);
  event.signaled = (send.flags & IBV_SEND_SIGNALED) != 0 || signals_all(*qp);
  trace->work.add(event);
}

void posted(const ibv_qp* qp, const ibv_send_wr* list, const ibv_send_wr* end, Instant began) {
  for (; list != end && list != nullptr; list = list->next) {
    // These need not have a gather list.
    const bool bare = list->opcode == IBV_WR_LOCAL_INV || list->opcode == IBV_WR_BIND_MW;
    const std::uint64_t length = bare ? 0 : length_of(list->sg_list, list->num_sge);
    posted(qp, {list->wr_id, list->opcode, list->send_flags, length}, began);
  }
}

void posted(const ibv_qp* qp, const ibv_recv_wr* list, const ibv_recv_wr* end, Instant began) {
  posted_receives(Kind::receive, qp->qp_num, list, end, began);
}

void posted(const ibv_srq* /*srq*/, const ibv_recv_wr* list, const ibv_recv_wr* end,
            Instant began) {
  posted_receives(Kind::shared_receive, 0, list, end, began);
}

void polled(std::span<const ibv_wc> completions) {
  if (completions.empty()) return;
  const Instant now = time_for_work();
  tally->add(Figure::completions, completions.size());
  for (const ibv_wc& completion : completions) {
    const bool failed = completion.status != IBV_WC_SUCCESS;
    const bool received = !failed && (completion.opcode & IBV_WC_RECV) != 0;
    if (failed) tally->add(Figure::failed_completions);
    if (received && completion.opcode == IBV_WC_RECV) {
      tally->add(Figure::received_bytes, completion.byte_len);
    }
    if (trace == nullptr || (now == Instant{} && !failed)) continue;
    TraceEvent event = event_at(now != Instant{} ? now : monotonic_now(), Kind::completion,
                                completion.qp_num, completion.wr_id, failed ? 0 : completion.opcode,
                                received ? completion.byte_len : 0);
    event.status = completion.status;
    if (!trace->work.add(event) && failed) trace->calls.add(event);
  }
}

void polled(ibv_cq_ex* cq, const ibv_cq_ex& provider) {
  ibv_wc completion{.wr_id = cq->wr_id, .status = cq->status};
  if (provider.read_qp_num != nullptr) completion.qp_num = provider.read_qp_num(cq);
  if (cq->status == IBV_WC_SUCCESS) {
    completion.opcode = provider.read_opcode(cq);
    if (provider.read_byte_len != nullptr) completion.byte_len = provider.read_byte_len(cq);
  }
  polled({&completion, 1});
}

void called(std::optional<fabric::Verb> verb, std::optional<Qpn> qp, Instant began,
            const Result<>& result) {
  if (began == Instant{} || !verb) return;
  TraceEvent event = event_at(began, Kind::verb, raw(qp.value_or(Qpn{})),
                              (monotonic_now() - began).count(), raw(*verb));
  event.status = result ? 0 : result.error().error_number();
  trace->calls.add(event);
}

void took_cm_event(ByteView response) {
  if (trace == nullptr) return;
  const auto taken = load_prefix<rdma_ucm_event_resp>(response);
  TraceEvent event = event_at(monotonic_now(), Kind::cm_event, 0, taken.id, taken.event);
  event.status = static_cast<std::int32_t>(taken.status);
  trace->calls.add(event);
}

}  // namespace softhca::preload::recording
