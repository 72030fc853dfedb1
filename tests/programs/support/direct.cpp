#include "programs/support/direct.hpp"

#include <atomic>
#include <cstring>

namespace programs {
namespace {

void store_word(__be32& word, std::uint32_t value) {
  std::atomic_ref(word).store(htobe32(value), std::memory_order_release);
}

}  // namespace

void Mlx5Test::SetUp() {
  if (!any_port().device.starts_with("mlx5")) GTEST_SKIP() << "the first device is no mlx5";
}

DirectCq::DirectCq(ibv_cq* cq) {
  mlx5dv_obj object{};
  object.cq = {cq, &cq_};
  EXPECT_EQ(mlx5dv_init_obj(&object, MLX5DV_OBJ_CQ), 0);
}

std::optional<mlx5_cqe64> DirectCq::poll() {
  auto* end = static_cast<char*>(cq_.buf) + std::size_t{consumed_ % cq_.cqe_cnt + 1} * cq_.cqe_size;
  mlx5_cqe64& entry = reinterpret_cast<mlx5_cqe64*>(end)[-1];
  const std::uint8_t last = std::atomic_ref(entry.op_own).load();
  if (last >> 4 == MLX5_CQE_INVALID || (last & 1) != consumed_ / cq_.cqe_cnt % 2) return {};
  const mlx5_cqe64 copy = entry;
  ++consumed_;
  if (reports_index) store_word(cq_.dbrec[0], consumed_ & 0xffffff);
  return copy;
}

mlx5_cqe64 DirectCq::next(Caller caller) {
  std::optional<mlx5_cqe64> found;
  if (!eventually([&] { return (found = poll()).has_value(); })) give_up("no CQE came", caller);
  return *found;
}

void DirectCq::arm() {
  const std::uint32_t request = events % 4 << 28 | (consumed_ & 0xffffff);
  store_word(cq_.dbrec[1], request);
  *reinterpret_cast<volatile std::uint64_t*>(static_cast<char*>(cq_.cq_uar) + MLX5_CQ_DOORBELL) =
      htobe64(std::uint64_t{request} << 32 | cq_.cqn);
}

void Wqe::append(const void* data, std::size_t size) {
  const auto* start = static_cast<const std::uint8_t*>(data);
  bytes.insert(bytes.end(), start, start + size);
}

Wqe& Wqe::remote(Remote place) {
  const mlx5_wqe_raddr_seg segment{htobe64(place.address), htobe32(place.key), 0};
  append(&segment, sizeof segment);
  return *this;
}

Wqe& Wqe::pointer(const ibv_sge& buffer) {
  const mlx5_wqe_data_seg segment{htobe32(buffer.length), htobe32(buffer.lkey),
                                  htobe64(buffer.addr)};
  append(&segment, sizeof segment);
  return *this;
}

Wqe& Wqe::inlined(Bytes data) {
  const std::uint32_t length = htobe32(static_cast<std::uint32_t>(data.size()) | MLX5_INLINE_SEG);
  append(&length, sizeof length);
  append(data.data(), data.size());
  bytes.resize((bytes.size() + 15) / 16 * 16);
  return *this;
}

DirectQp::DirectQp(ibv_qp* qp) : number_(qp->qp_num) {
  mlx5dv_obj object{};
  object.qp = {qp, &qp_};
  EXPECT_EQ(mlx5dv_init_obj(&object, MLX5DV_OBJ_QP), 0);
}

std::uint16_t DirectQp::post(const Wqe& wqe) {
  const std::uint16_t index = blocks_;
  mlx5_wqe_ctrl_seg control{};
  std::vector<std::uint8_t> all(sizeof control);
  all.insert(all.end(), wqe.bytes.begin(), wqe.bytes.end());
  // With junk where UCX leaves it.
  mlx5dv_set_ctrl_seg(&control, index, wqe.opcode, 0, number_, MLX5_WQE_CTRL_CQ_UPDATE,
                      static_cast<std::uint8_t>(all.size() / 16), 0xa5, 0xa5a5a5a5);
  std::memcpy(all.data(), &control, sizeof control);
  all.resize((all.size() + MLX5_SEND_WQE_BB - 1) / MLX5_SEND_WQE_BB * MLX5_SEND_WQE_BB);
  for (std::size_t at = 0; at < all.size(); at += MLX5_SEND_WQE_BB) {
    std::memcpy(
        static_cast<char*>(qp_.sq.buf) + std::size_t{blocks_++ % qp_.sq.wqe_cnt} * qp_.sq.stride,
        &all[at], MLX5_SEND_WQE_BB);
  }
  store_word(qp_.dbrec[MLX5_SND_DBR], blocks_);
  std::uint64_t start = 0;
  std::memcpy(&start, &control, sizeof start);
  *static_cast<volatile std::uint64_t*>(qp_.bf.reg) = start;
  return index;
}

void DirectQp::receive(const ibv_sge& buffer) {
  auto* entry = reinterpret_cast<mlx5_wqe_data_seg*>(
      static_cast<char*>(qp_.rq.buf) + std::size_t{receives_++ % qp_.rq.wqe_cnt} * qp_.rq.stride);
  mlx5dv_set_data_seg(entry, buffer.length, buffer.lkey, buffer.addr);
  if (qp_.rq.stride > sizeof *entry) mlx5dv_set_data_seg(entry + 1, 0, MLX5_INVALID_LKEY, 0);
  store_word(qp_.dbrec[MLX5_RCV_DBR], receives_);
}

}  // namespace programs
