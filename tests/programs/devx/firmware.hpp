// Queues that are made with DEVX commands and driven by hand, as UCX does. The places of the fields
// are those in rdma-core's mlx5_ifc.h, in bits.
#pragma once

#include <infiniband/mlx5dv.h>

#include "programs/support/pair.hpp"

namespace programs::devx {

/// A command, or its answer.
struct Bits {
  Bits() = default;
  explicit Bits(std::uint16_t opcode) { set(0, 16, opcode); }

  Bits& set(unsigned at, unsigned width, std::uint64_t value);
  std::uint64_t get(unsigned at, unsigned width) const;
  std::uint64_t status() const { return get(0, 8); }

  std::array<std::uint8_t, 0x140> bytes{};
};

/// What a command has made.
class Object {
 public:
  /// If that fails, `error` and `answer` say why.
  Object(const Device& device, const Bits& command);
  Object(const Object&) = delete;
  ~Object();

  std::uint32_t number() const { return static_cast<std::uint32_t>(answer.get(0x48, 24)); }

  Bits answer;
  mlx5dv_devx_obj* handle;
  int error;
};

/// An RC QP with its CQ. Their rings and doorbell records lie in one umem, between other data.
class Queues {
 public:
  static constexpr std::uint32_t entries = 16;

  explicit Queues(const Device& device);

  Bits cq_command() const;
  Bits qp_command() const;
  /// Gives the firmware's status.
  std::uint64_t modify(Bits command) const;
  void connect(const QpAddress& peer) const;
  QpAddress address() const { return {device_.address(), qp->number(), 0}; }

  /// `segments` follow the control segment, in one block. Without `rings`, only the record tells.
  void post(std::uint8_t opcode, std::uint8_t modifier, const std::vector<std::uint32_t>& segments,
            bool rings = true);
  void receive(const ibv_sge& segment);
  mlx5_cqe64 next_completion();
  void arm() const;

  std::optional<Object> cq, qp;

  ~Queues();

 private:
  std::uint32_t& record(std::size_t offset) const;

  const Device& device_;
  Mapping memory_{4 * page};
  mlx5dv_devx_umem* umem_;
  mlx5dv_devx_uar* uar_;
  std::uint32_t sent_ = 0, received_ = 0, polled_ = 0;
};

/// As the words of a segment.
std::vector<std::uint32_t> words_of(const ibv_sge& segment);
std::vector<std::uint32_t> words_of(Remote remote);
std::vector<std::uint32_t> operator+(std::vector<std::uint32_t> first,
                                     const std::vector<std::uint32_t>& second);

}  // namespace programs::devx
