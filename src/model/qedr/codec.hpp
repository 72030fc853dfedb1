// The formats of the queues: WQEs in wqe.cpp, and CQEs in cqe.cpp.
#pragma once

#include "adapter/codec.hpp"

namespace softhca::model::qedr {

using adapter::RingView;

class Codec final : public adapter::Codec {
 public:
  [[nodiscard]] Notify armed_for(const RingView& cq, std::uint32_t events) const override;

  [[nodiscard]] std::optional<Opcode> posted_opcode(const RingView& ring,
                                                    std::uint32_t index) const override;
  void read_send(const RingView& ring, std::uint32_t index, Opcode opcode, QpType type,
                 transport::SendWqe& wqe) const override;
  [[nodiscard]] std::uint32_t receives_posted(const RingView& ring,
                                              std::uint32_t consumed) const override;
  void fetch_receive(const RingView& ring, std::uint32_t position, bool shared,
                     transport::ReceiveWqe& wqe) const override;
  [[nodiscard]] std::uint32_t next_shared_slot(const RingView& ring,
                                               std::uint32_t slot) const override;

  void clear_completions(const RingView& ring, std::uint32_t index) const override;
  [[nodiscard]] std::uint32_t completions_unread(const RingView& ring,
                                                 std::uint32_t produced) const override;
  void write_completion(const RingView& ring, std::uint32_t index, const transport::Cqe& cqe,
                        const adapter::CompletionContext& context) const override;
  [[nodiscard]] bool completion_written(const RingView& ring, std::uint32_t index) const override;
  void free_srq_places(memory::Space& owner, std::uint64_t srq, const adapter::Ring& ring,
                       std::uint32_t count) const override;
  [[nodiscard]] std::uint32_t void_completions(const RingView& ring, std::uint32_t produced,
                                               std::uint64_t handle,
                                               adapter::QpEnd end) const override;
  [[nodiscard]] Notify take_arm_request(const RingView& cq) const override;
  [[nodiscard]] std::uint32_t switch_completions(const RingView& from, const RingView& to,
                                                 std::uint32_t produced) const override;
};

}  // namespace softhca::model::qedr
