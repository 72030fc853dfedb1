// The ConnectX's privileged queues: CQs and SRQs in driver_queues.cpp, QPs in driver_qp.cpp, and
// the form of a send entry in driver_send.cpp.
#pragma once

#include <unordered_map>

#include "adapter/driver.hpp"
#include "model/connectx/driver.hpp"
#include "model/mlx4/device.hpp"
#include "model/mlx4/formats.hpp"

namespace softhca::model::mlx4 {

class DriverQp;
class DriverSrq;

struct Driver final : adapter::Driver {
  Driver(const Device& of, adapter::PageSource& source) : model(of), pages(source) {}

  Result<std::unique_ptr<adapter::DriverCq>> make_cq(std::uint32_t entries,
                                                     bool timestamps) override;
  Result<std::unique_ptr<adapter::DriverSrq>> make_srq(std::uint32_t requests,
                                                       std::uint32_t segments,
                                                       adapter::DriverCq* xrc_cq) override;
  Result<std::unique_ptr<adapter::DriverQp>> make_qp(
      const adapter::DriverQpOptions& options) override;

  const Device& model;
  adapter::PageSource& pages;
  /// By the numbers that completions carry.
  std::unordered_map<std::uint32_t, DriverQp*> qps;
  std::unordered_map<std::uint32_t, DriverSrq*> srqs;
};

class DriverCq final : public adapter::DriverCq {
 public:
  DriverCq(Driver& driver, bool timestamps) : driver_(driver), timestamps_(timestamps) {}

  Result<> create(std::uint32_t entries);
  [[nodiscard]] const adapter::CqLayout& layout() const override { return ring_.layout; }
  std::optional<adapter::Polled> poll() override;
  void arm(Notify notify, std::uint32_t events) override;
  Result<adapter::CqLayout> begin_resize(std::uint32_t entries) override;
  void end_resize(bool switched) override;

  /// Removes a QP's unread entries. Its receives go back to `srq`, if it has one.
  void clean(std::uint32_t identity, DriverSrq* srq);
  void clean(Srqn xrc_srq);

 private:
  struct Buffer {
    adapter::Pages pages;
    adapter::CqLayout layout;
  };

  Result<Buffer> allocate(std::uint32_t entries);
  [[nodiscard]] std::optional<CompletionEntry> entry_at(std::uint32_t index) const;
  std::optional<std::uint64_t> take_id(const CompletionEntry& entry);
  template <class Predicate>
  void remove_if(Predicate unwanted);
  void advance(std::uint32_t entries);

  Driver& driver_;
  bool timestamps_;
  adapter::Pages record_;
  Buffer ring_, next_ring_;
  std::uint32_t consumed_ = 0;
};

class DriverSrq final : public LinkedSrq {
 public:
  DriverSrq(Driver& driver, DriverCq* xrc_cq) : driver_(driver), xrc_cq_(xrc_cq) {}
  ~DriverSrq() override;

  void start(Srqn number) override;

 private:
  Driver& driver_;
  DriverCq* xrc_cq_;
  std::optional<Srqn> number_;
};

class DriverQp final : public adapter::DriverQp {
 public:
  DriverQp(Driver& driver, const adapter::DriverQpOptions& options);
  ~DriverQp() override;

  Result<> create(const adapter::DriverQpOptions& options);
  [[nodiscard]] const adapter::QpLayout& layout() const override { return layout_; }
  void start(std::uint32_t identity) override;
  void reset() override;
  Result<> post_send(const SendRequest& request, const adapter::BuiltHeaders* headers) override;
  Result<> post_receive(const ReceiveRequest& request) override;

  /// The id of the request that a completion names. Its place is then free, and those before it.
  std::optional<std::uint64_t> complete(bool is_send, std::uint16_t index);

 private:
  /// Requests from `tail` to `head` are outstanding.
  struct Queue {
    std::vector<std::uint64_t> ids;
    std::uint32_t head = 0, tail = 0;
  };

  void clean_cqs();
  void prepare_rings();

  Driver& driver_;
  QpType type_;
  DriverCq* send_cq_;
  DriverCq* receive_cq_;
  DriverSrq* srq_;
  std::uint32_t identity_ = 0;
  adapter::Pages pages_;
  adapter::QpLayout layout_;
  Queue sends_, receives_;
};

/// The size field of a control segment allows no more.
inline constexpr std::uint32_t max_send_entry = ControlSegment::size_mask * unit;

/// The bytes that each of a type's entries needs besides its gather list.
std::uint32_t fixed_segments_of(QpType type, bool large_send);

/// Builds an entry in `entry`, with its owner bit clear. Returns its size.
Result<std::uint32_t> build_send_entry(std::span<std::byte> entry, QpType type,
                                       const SendRequest& request,
                                       const adapter::BuiltHeaders* headers);

}  // namespace softhca::model::mlx4
