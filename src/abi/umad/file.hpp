// An open /dev/infiniband/umadN: its agents, and the messages that wait to be read.
#pragma once

#include "abi/control/device_file.hpp"
#include "abi/control/readiness.hpp"
#include "abi/umad/calls.hpp"
#include "abi/umad/marshal.hpp"
#include "subnet/subnet_services.hpp"

namespace softhca::umad {

class File final : public control::DeviceFile {
 public:
  static constexpr std::size_t max_agents = 32;
  /// What arrives beyond these is dropped, as by a full receive queue.
  static constexpr std::size_t max_unread = 1U << 16;
  static constexpr std::size_t max_unread_bytes = subnet::Rmpp::max_bytes;

  File(subnet::SubnetServices& services, adapter::PortAddress port, control::Readiness readiness)
      : services_(services), port_(port), readiness_(std::move(readiness)) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() override;

  Result<> write(control::Message& request, control::Message& reply) override;
  void adapter_removed(std::uint32_t index) override;

 private:
  struct Unread {
    ib_user_mad_hdr header;
    Bytes message;
  };

  void remove_agents();
  // `out` is for the program, also after a refusal.
  Result<> execute(const Call& call, ByteView in, Bytes& out);
  Result<> take(std::size_t room, Bytes& out);

  Result<std::uint32_t> add_agent(const ib_user_mad_reg_req2& request);
  Result<subnet::ClientId> agent(std::uint32_t id) const;
  Result<> send(ByteView written);
  void queue(std::uint32_t agent, subnet::Delivery delivery);
  [[nodiscard]] std::size_t header_size() const {
    return has_pkey_index_ ? sizeof(ib_user_mad_hdr) : sizeof(ib_user_mad_hdr_old);
  }

  subnet::SubnetServices& services_;
  adapter::PortAddress port_;
  control::Readiness readiness_;
  std::array<std::optional<subnet::ClientId>, max_agents> agents_;
  std::deque<Unread> unread_;
  std::size_t unread_bytes_ = 0;
  bool has_pkey_index_ = false;
  /// From the first agent on, the header's size is settled.
  bool used_ = false;
  bool removed_ = false;
};

}  // namespace softhca::umad
