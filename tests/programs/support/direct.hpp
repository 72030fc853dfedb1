// mlx5's direct verbs: posting and polling with loads and stores alone, as UCX does.
#pragma once

#include <infiniband/mlx5dv.h>

#include "programs/support/features.hpp"

namespace programs {

/// Skips the test unless the first device is an mlx5.
class Mlx5Test : public testing::Test {
 protected:
  void SetUp() override;
};

class DirectCq {
 public:
  explicit DirectCq(ibv_cq* cq);

  std::optional<mlx5_cqe64> poll();
  /// Fails the test if none comes.
  mlx5_cqe64 next(Caller caller = Caller::current());
  void arm();

  /// UCX never tells the adapter what it has read.
  bool reports_index = true;
  /// That it has read.
  std::uint32_t events = 0;

 private:
  mlx5dv_cq cq_{};
  std::uint32_t consumed_ = 0;
};

/// The segments of a WQE after its control segment.
class Wqe {
 public:
  explicit Wqe(std::uint8_t code) : opcode(code) {}

  Wqe& remote(Remote place);
  Wqe& pointer(const ibv_sge& buffer);
  Wqe& inlined(Bytes data);

  std::uint8_t opcode;
  std::vector<std::uint8_t> bytes;

 private:
  void append(const void* data, std::size_t size);
};

class DirectQp {
 public:
  explicit DirectQp(ibv_qp* qp);

  /// Signaled. Returns the index that its CQE will have.
  std::uint16_t post(const Wqe& wqe);
  void receive(const ibv_sge& buffer);

 private:
  mlx5dv_qp qp_{};
  std::uint32_t number_;
  std::uint16_t blocks_ = 0, receives_ = 0;
};

inline std::uint8_t opcode_of(const mlx5_cqe64& cqe) { return cqe.op_own >> 4; }
inline std::uint8_t syndrome_of(const mlx5_cqe64& cqe) {
  return static_cast<std::uint8_t>(be64toh(cqe.timestamp));
}

}  // namespace programs
