// Amazon's Elastic Fabric Adapter: its identity, limits, commands and counters.
#pragma once

#include "adapter/device.hpp"
#include "model/efa/codec.hpp"

namespace softhca::model::efa {

class Device final : public adapter::Device {
 public:
  using OwnCodec = Codec;

  [[nodiscard]] const adapter::Identity& identity() const override;
  [[nodiscard]] const adapter::Limits& limits() const override;
  [[nodiscard]] std::unique_ptr<adapter::Driver> open_driver(
      adapter::PageSource& pages) const override;
  [[nodiscard]] const adapter::Codec& codec() const override { return codec_; }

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
  /// It has only one.
  [[nodiscard]] Result<QpType> driver_qp_type(ByteView /*data*/) const override {
    return QpType::srd;
  }
  [[nodiscard]] Result<adapter::QpLayout> qp_layout(const adapter::QpShape& shape,
                                                    ByteView data) const override;
  [[nodiscard]] Bytes queue_data(const adapter::Ring& ring,
                                 const adapter::Ring& receive) const override;
  [[nodiscard]] std::vector<adapter::NamedCount> hw_counters(
      const adapter::AdapterState& adapter, PortNumber port,
      const adapter::TrafficTotals& traffic) const override;

  // It keeps attributes as they were given, and each doorbell lies with its queue.
  void adjust(QpChange& /*change*/) const override {}
  void report(QpAttributes& /*attributes*/) const override {}
  [[nodiscard]] std::size_t doorbell_bytes() const override { return 0; }
  adapter::Doorbells take_doorbells(std::byte* /*pages*/) const override { return {true, true}; }

 private:
  static constexpr Codec codec_{};
};

}  // namespace softhca::model::efa
