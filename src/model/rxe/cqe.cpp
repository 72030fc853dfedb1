// Writing CQEs.
#include "base/big_endian.hpp"
#include "model/rxe/codec.hpp"
#include "model/rxe/formats.hpp"

namespace softhca::model::rxe {
namespace {

/// The ibv_wc_opcode of each `Opcode`.
constexpr std::array<std::uint8_t, raw(Opcode::flush) + 1> completion_codes{1, 1, 0, 0, 2, 3, 4,
                                                                            6, 5, 0, 7, 0, 9, 8};

}  // namespace

void Codec::clear_completions(const RingView& ring, std::uint32_t index) const {
  Queue(ring).start_at(index);
}

std::uint32_t Codec::completions_unread(const RingView& ring, std::uint32_t produced) const {
  return Queue(ring).unconsumed_before(produced);
}

void Codec::write_completion(const RingView& ring, std::uint32_t index, const transport::Cqe& cqe,
                             const adapter::CompletionContext& context) const {
  const Opcode opcode = cqe.opcode;
  CompletionEntry entry{.wr_id = cqe.id,
                        .status = raw(cqe.status),
                        .opcode = completion_codes[raw(opcode)],
                        .byte_len = cqe.length,
                        .qp_num = raw(context.qp),
                        .wc_flags = has_immediate(opcode) ? with_immediate : 0,
                        .port_num = 1,
                        .reserved = raw(opcode)};
  if (!context.is_send) {
    entry.opcode = opcode == Opcode::write_with_immediate ? receives_write : completes_receive;
    entry.src_qp = raw(cqe.origin.qp);
    entry.sl = cqe.origin.service_level;
    entry.wc_flags |= cqe.origin.global ? with_grh : 0;
    if (has_immediate(opcode)) entry.ex.imm_data = to_big_endian(cqe.immediate);
    if (opcode == Opcode::send_with_invalidate) {
      entry.wc_flags |= with_invalidate;
      entry.ex.invalidate_rkey = cqe.immediate;
    }
  } else if (opcode == Opcode::atomic_write) {
    entry.byte_len = sizeof(std::uint64_t);
  }
  store(ring.entry(index), entry);
  Queue(ring).set_producer(index + 1);
}

bool Codec::completion_written(const RingView& ring, std::uint32_t index) const {
  return Queue(ring).produced_from(index) == 1;
}

/// The consumer does not poll meanwhile.
std::uint32_t Codec::switch_completions(const RingView& from, const RingView& to,
                                        std::uint32_t produced) const {
  const std::uint32_t unread = std::min(completions_unread(from, produced), to.count - 1);
  move_entries(from, to, produced - unread, unread);
  return produced;
}

}  // namespace softhca::model::rxe
