// Posting a privileged consumer's receives to a ConnectX, and reading their CQEs.
#pragma once

#include <vector>

#include "adapter/driver.hpp"
#include "model/connectx/formats.hpp"

namespace softhca::model::connectx {

/// Fills the units from `at` to `end`, which are enough.
void write_scatter_list(std::byte* at, const std::byte* end, std::span<const Segment> segments);

/// `word` is the CQE's immediate, invalidated key or P_Key index, as the opcode says.
void read_receive_opcode(ReceiveOpcode opcode, std::uint32_t word, Completion& completion);
Status status_for(std::uint8_t syndrome);

/// Its free entries form a list from `head_` to `tail_`, which the adapter follows.
class LinkedSrq : public adapter::DriverSrq {
 public:
  /// `layout` has no addresses yet.
  Result<> create(adapter::PageSource& source, const adapter::SrqLayout& layout);
  [[nodiscard]] const adapter::SrqLayout& layout() const override { return layout_; }
  Result<> post_receive(const ReceiveRequest& request) override;
  void give_back(std::uint32_t position) override;
  /// The id of the receive at `position`, which is then free.
  std::uint64_t complete(std::uint32_t position);

 private:
  adapter::Pages pages_;
  adapter::SrqLayout layout_;
  std::vector<std::uint64_t> ids_;
  std::uint32_t head_ = 0, tail_ = 0, posted_ = 0;
};

}  // namespace softhca::model::connectx
