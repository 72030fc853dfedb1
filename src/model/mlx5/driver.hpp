// The ConnectX-7's privileged queues: CQs and SRQs in driver_queues.cpp, and QPs in driver_qp.cpp.
#pragma once

#include <unordered_map>

#include "model/connectx/driver.hpp"
#include "model/mlx5/device.hpp"
#include "model/mlx5/rings.hpp"

namespace softhca::model::mlx5 {

/// What a CQE's user index names: a QP, or an XRC SRQ.
class Completer {
 public:
  /// Fills in what only the queue knows, and frees the request's place. False if it has no such.
  virtual bool finish(std::uint16_t index, Completion& completion) = 0;

 protected:
  ~Completer() = default;
};

struct Driver final : adapter::Driver {
  Driver(const Device& of, adapter::PageSource& source) : model(of), pages(source) {}

  Result<std::unique_ptr<adapter::DriverCq>> make_cq(std::uint32_t entries,
                                                     bool timestamps) override;
  Result<std::unique_ptr<adapter::DriverSrq>> make_srq(std::uint32_t requests,
                                                       std::uint32_t segments,
                                                       adapter::DriverCq* xrc_cq) override;
  Result<std::unique_ptr<adapter::DriverQp>> make_qp(
      const adapter::DriverQpOptions& options) override;

  /// Gives it a user index.
  std::uint32_t add(Completer& completer);

  const Device& model;
  adapter::PageSource& pages;
  std::unordered_map<std::uint32_t, Completer*> completers;
  std::uint32_t last_index = 0;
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

  /// Removes the unread entries with that user index. Their receives go back to `srq`, if any.
  void clean(std::uint32_t user_index, LinkedSrq* srq);

 private:
  struct Buffer {
    adapter::Pages pages;
    adapter::CqLayout layout;
  };

  [[nodiscard]] bool has_entry(std::uint32_t index) const;
  void advance(std::uint32_t entries);

  Driver& driver_;
  bool timestamps_;
  adapter::Pages record_;
  Buffer ring_, next_ring_;
  std::uint32_t consumed_ = 0;
};

}  // namespace softhca::model::mlx5
