// The ConnectX-7: its identity, limits and commands.
#pragma once

#include "adapter/device.hpp"
#include "adapter/unshared_rings.hpp"
#include "model/mlx5/codec.hpp"

namespace softhca::model::mlx5 {

class Device final : public adapter::Device {
 public:
  using OwnCodec = adapter::WithUnsharedRings<Codec>;

  [[nodiscard]] const adapter::Identity& identity() const override;
  [[nodiscard]] const adapter::Limits& limits() const override;
  [[nodiscard]] std::unique_ptr<adapter::Driver> open_driver(
      adapter::PageSource& pages) const override;
  [[nodiscard]] const adapter::Codec& codec() const override { return codec_; }

  [[nodiscard]] Result<Bytes> open_context(ByteView data, bool firmware_commands) const override;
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
  [[nodiscard]] Result<QpType> driver_qp_type(ByteView data) const override;
  [[nodiscard]] Result<adapter::QpLayout> qp_layout(const adapter::QpShape& shape,
                                                    ByteView data) const override;
  [[nodiscard]] Bytes modified_qp_data(Qpn number) const override;
  [[nodiscard]] std::span<const adapter::Method> methods() const override;
  [[nodiscard]] Result<adapter::WqLayout> wq_layout(const QpCapacity& asked,
                                                    ByteView data) const override;
  [[nodiscard]] Result<adapter::ReceiveHash> receive_hash(ByteView data) const override;
  [[nodiscard]] std::vector<adapter::NamedCount> hw_counters(
      const adapter::AdapterState& adapter, PortNumber port,
      const adapter::TrafficTotals& traffic) const override;
  void adjust(QpChange& change) const override;
  void report(QpAttributes& attributes) const override;

  [[nodiscard]] std::size_t doorbell_bytes() const override;
  void prepare_pages(std::byte* pages) const override;
  adapter::Doorbells take_doorbells(std::byte* pages) const override;

 private:
  static constexpr OwnCodec codec_{};
};

}  // namespace softhca::model::mlx5
