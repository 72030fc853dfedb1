// The InfiniHost's privileged queues: CQs in driver_cq.cpp, and work queues in driver_work.cpp.
#pragma once

#include <unordered_map>

#include "adapter/driver.hpp"
#include "model/mthca/device.hpp"
#include "model/mthca/formats.hpp"

namespace softhca::model::mthca {

class DriverQp;

struct Driver final : adapter::Driver {
  Driver(const Device& of, adapter::PageSource& source) : model(of), pages(source) {}

  Result<std::unique_ptr<adapter::DriverCq>> make_cq(std::uint32_t entries,
                                                     bool timestamps) override;
  Result<std::unique_ptr<adapter::DriverSrq>> make_srq(std::uint32_t requests,
                                                       std::uint32_t segments,
                                                       adapter::DriverCq* xrc_cq) override;
  Result<std::unique_ptr<adapter::DriverQp>> make_qp(
      const adapter::DriverQpOptions& options) override;

  /// One buffer for rings whose entries are offsets so far, with their records behind them.
  Result<adapter::Pages> place(std::initializer_list<adapter::Ring*> rings);

  const Device& model;
  adapter::PageSource& pages;
  /// By the numbers that completions carry.
  std::unordered_map<std::uint32_t, DriverQp*> qps;
};

/// Its free entries form a list from `head_` to `tail_`, which the adapter follows.
class DriverSrq final : public adapter::DriverSrq {
 public:
  DriverSrq(adapter::Pages pages, const adapter::SrqLayout& layout);

  [[nodiscard]] const adapter::SrqLayout& layout() const override { return layout_; }
  void start(Srqn /*number*/) override {}
  Result<> post_receive(const ReceiveRequest& request) override;
  void give_back(std::uint32_t position) override;
  /// The id of the receive at `offset`, which is then free.
  std::uint64_t complete(std::uint32_t offset);

 private:
  adapter::Pages pages_;
  adapter::SrqLayout layout_;
  RingView ring_;
  std::vector<std::uint64_t> ids_;
  std::uint32_t head_ = 0, tail_ = 0, posted_ = 0;
};

class DriverCq final : public adapter::DriverCq {
 public:
  explicit DriverCq(Driver& driver) : driver_(driver) {}

  Result<> create(std::uint32_t entries);
  [[nodiscard]] const adapter::CqLayout& layout() const override { return current_.layout; }
  std::optional<adapter::Polled> poll() override;
  void arm(Notify notify, std::uint32_t events) override;
  Result<adapter::CqLayout> begin_resize(std::uint32_t entries) override;
  void end_resize(bool switched) override;

  /// Removes a QP's unread entries. Its receives go back to `srq`, if it has one.
  void clean(std::uint32_t identity, DriverSrq* srq);

 private:
  struct Buffer {
    adapter::Pages pages;
    adapter::CqLayout layout;
  };

  Result<Buffer> allocate(std::uint32_t entries);
  [[nodiscard]] RingView ring() const { return own_view(current_.layout.ring); }
  [[nodiscard]] std::optional<CompletionEntry> entry_at(std::uint32_t index) const;
  /// Gives the oldest entries back to the adapter.
  void release(std::uint32_t entries);

  Driver& driver_;
  adapter::Pages records_;
  Buffer current_, next_;
  std::uint32_t consumed_ = 0;
};

class DriverQp final : public adapter::DriverQp {
 public:
  DriverQp(Driver& driver, const adapter::DriverQpOptions& options, adapter::Pages pages,
           const adapter::QpLayout& layout);
  ~DriverQp() override;

  [[nodiscard]] const adapter::QpLayout& layout() const override { return layout_; }
  void start(std::uint32_t identity) override;
  void reset() override;
  Result<> post_send(const SendRequest& request, const adapter::BuiltHeaders* headers) override;
  Result<> post_receive(const ReceiveRequest& request) override;

  /// The id of the request that a completion names. Its place is then free, and those before it.
  std::optional<std::uint64_t> complete(bool is_send, std::uint32_t offset);

 private:
  /// Requests from `tail` to `head` are outstanding.
  struct Queue {
    explicit Queue(const adapter::Ring& of) : ring(own_view(of)), ids(of.count) {}
    [[nodiscard]] Result<> check_room() const;
    void publish(std::uint64_t id);

    RingView ring;
    std::vector<std::uint64_t> ids;
    std::uint32_t head = 0, tail = 0;
  };

  void clean_cqs();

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

}  // namespace softhca::model::mthca
