// Linux's Soft-RoCE device: its identity, limits and commands.
#pragma once

#include "adapter/device.hpp"
#include "model/rxe/codec.hpp"

namespace softhca::model::rxe {

class Device final : public adapter::Device {
 public:
  using OwnCodec = Codec;

  [[nodiscard]] const adapter::Identity& identity() const override;
  [[nodiscard]] const adapter::Limits& limits() const override;
  [[nodiscard]] std::unique_ptr<adapter::Driver> open_driver(
      adapter::PageSource& pages) const override;
  [[nodiscard]] const adapter::Codec& codec() const override { return codec_; }

  [[nodiscard]] Bytes context_data() const override { return {}; }
  [[nodiscard]] Bytes device_data() const override { return {}; }
  [[nodiscard]] Bytes object_data(ObjectKind kind, std::uint32_t number) const override;
  [[nodiscard]] Result<adapter::CqLayout> cq_layout(std::uint32_t entries,
                                                    ByteView data) const override;
  [[nodiscard]] Result<adapter::CqLayout> resized_cq_layout(std::uint32_t entries,
                                                            ByteView data) const override {
    return cq_layout(entries, data);
  }
  [[nodiscard]] Result<adapter::SrqLayout> srq_layout(std::uint32_t requests,
                                                      std::uint32_t segments,
                                                      ByteView data) const override;
  [[nodiscard]] Result<adapter::QpLayout> qp_layout(const adapter::QpShape& shape,
                                                    ByteView data) const override;
  [[nodiscard]] Bytes queue_data(const adapter::Ring& ring,
                                 const adapter::Ring& receive) const override;
  [[nodiscard]] Result<adapter::SrqLayout> resized_srq_layout(const adapter::Ring& former,
                                                              std::uint32_t requests,
                                                              ByteView data) const override;
  [[nodiscard]] std::uint64_t resized_srq_response(ByteView data) const override;

  // It keeps attributes as they were given, and is rung by commands alone.
  void adjust(QpChange& /*change*/) const override {}
  void report(QpAttributes& /*attributes*/) const override {}
  [[nodiscard]] std::size_t doorbell_bytes() const override { return 0; }
  adapter::Doorbells take_doorbells(std::byte* /*pages*/) const override { return {}; }

  void clear_requests(const RingView& ring) const override;
  void move_receives(const RingView& from, const RingView& to,
                     std::uint32_t consumed) const override;

 private:
  static constexpr Codec codec_{};
};

}  // namespace softhca::model::rxe
