// The ConnectX-3 Pro: identity and commands in model.cpp, the send codec in send_queue.cpp, and
// the receive and completion codecs in receive_and_complete.cpp.
#pragma once

#include "adapter/model.hpp"

namespace softhca::model::mlx4 {

using adapter::RingView;

class Model final : public adapter::Model {
 public:
  [[nodiscard]] const adapter::Identity& identity() const override;
  [[nodiscard]] const adapter::Limits& limits() const override;
  [[nodiscard]] std::unique_ptr<adapter::Driver> open_driver(
      adapter::PageSource& pages) const override;

  [[nodiscard]] Bytes context_data() const override;
  [[nodiscard]] Bytes device_data() const override;
  [[nodiscard]] Bytes object_data(ObjectKind kind, std::uint32_t number) const override;
  [[nodiscard]] Result<adapter::CqLayout> cq_layout(std::uint32_t entries,
                                                    ByteView data) const override;
  [[nodiscard]] Result<adapter::CqLayout> resized_cq_layout(std::uint32_t entries,
                                                            ByteView data) const override;
  [[nodiscard]] Result<adapter::SrqLayout> srq_layout(std::uint32_t requests,
                                                      std::uint32_t segments,
                                                      ByteView data) const override;
  [[nodiscard]] Result<adapter::QpLayout> qp_layout(const adapter::QpShape& shape,
                                                    ByteView data) const override;
  void adjust(QpChange& change) const override;
  void report(QpAttributes& attributes) const override;

  [[nodiscard]] std::size_t doorbell_bytes() const override;
  adapter::Doorbells take_doorbells(std::byte* pages) const override;
  [[nodiscard]] Notify armed_for(const RingView& cq, std::uint32_t events) const override;

  bool fetch_send(const RingView& ring, std::uint32_t index, QpType type,
                  transport::SendRequest& request) const override;
  Fetched fetch_plain(const RingView& ring, std::uint32_t index, transport::PlainRequest& plain,
                      transport::InlineRoom& room) const override;
  [[nodiscard]] std::uint32_t receives_posted(const RingView& ring,
                                              std::uint32_t consumed) const override;
  void fetch_receive(const RingView& ring, std::uint32_t position, bool shared,
                     transport::ReceiveRequest& request) const override;
  [[nodiscard]] std::uint32_t next_shared_slot(const RingView& ring,
                                               std::uint32_t slot) const override;

  void clear_completions(const RingView& ring, std::uint32_t index) const override;
  [[nodiscard]] std::uint32_t completions_unread(const RingView& ring,
                                                 std::uint32_t produced) const override;
  void write_completion(const RingView& ring, std::uint32_t index,
                        const transport::Completion& completion,
                        const adapter::CompletionContext& context) const override;
  [[nodiscard]] bool completion_written(const RingView& ring, std::uint32_t index) const override;
  [[nodiscard]] std::uint32_t switch_completions(const RingView& from, const RingView& to,
                                                 std::uint32_t produced) const override;
};

// What users' queues and privileged ones have in common. The layouts have no addresses yet.
Result<adapter::CqLayout> size_cq(std::uint32_t entries);
Result<adapter::SrqLayout> size_srq(std::uint32_t requests, std::uint32_t segments);
/// The queue with the larger stride comes first.
void place_queues(adapter::QpLayout& layout, std::uint64_t buffer);
std::uint8_t supported_rate(std::uint8_t rate);

}  // namespace softhca::model::mlx4
