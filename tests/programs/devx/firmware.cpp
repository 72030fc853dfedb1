#include "programs/devx/firmware.hpp"

#include <endian.h>

#include <atomic>
#include <bit>

namespace programs::devx {
namespace {

constexpr std::size_t block = 64, unit = 16;
// In the umem. The CQ's ring is at its start, and the send ring follows the receive ring.
const std::size_t receive_ring = page, send_ring = page + Queues::entries * unit;
const std::size_t cq_record = 2 * page + 72, qp_record = cq_record + 64;
constexpr unsigned log_entries = std::countr_zero(Queues::entries);
// Where the contexts start in their commands.
constexpr unsigned cqc = 0x80, qpc = 0xc0, path = qpc + 0xc0;

}  // namespace

Bits& Bits::set(unsigned at, unsigned width, std::uint64_t value) {
  for (unsigned bit = at + width; bit-- != at; value >>= 1) {
    const unsigned mask = 0x80 >> bit % 8;
    bytes.at(bit / 8) = static_cast<std::uint8_t>((bytes[bit / 8] & ~mask) | (value & 1) * mask);
  }
  return *this;
}

std::uint64_t Bits::get(unsigned at, unsigned width) const {
  std::uint64_t value = 0;
  for (unsigned bit = at; bit < at + width; ++bit) {
    value = value << 1 | (bytes.at(bit / 8) >> (7 - bit % 8) & 1);
  }
  return value;
}

Object::Object(const Device& device, const Bits& command)
    : handle(mlx5dv_devx_obj_create(device.context(), &command, sizeof command, &answer,
                                    sizeof answer)),
      error(handle != nullptr ? 0 : errno) {}

Object::~Object() {
  if (handle != nullptr) {
    EXPECT_EQ(mlx5dv_devx_obj_destroy(handle), 0);
  }
}

Queues::Queues(const Device& device)
    : device_(device),
      umem_(mlx5dv_devx_umem_reg(device.context(), memory_.data(), memory_.size(),
                                 IBV_ACCESS_LOCAL_WRITE)),
      uar_(mlx5dv_devx_alloc_uar(device.context(), MLX5DV_UAR_ALLOC_TYPE_NC)) {
  must(umem_ != nullptr && uar_ != nullptr ? 0 : -1);
  for (std::size_t at = 0; at < entries; ++at) memory_.data()[at * block + 63] = 0xf1;
  must(cq.emplace(device, cq_command()).error);
  must(qp.emplace(device, qp_command()).error);
}

Queues::~Queues() {
  qp.reset();
  cq.reset();
  mlx5dv_devx_free_uar(uar_);
  EXPECT_EQ(mlx5dv_devx_umem_dereg(umem_), 0);
}

Bits Queues::cq_command() const {
  return Bits(0x400)
      .set(cqc + 0x20, 32, umem_->umem_id)
      .set(cqc + 0x63, 5, log_entries)
      .set(cqc + 0x68, 24, uar_->page_id)
      .set(cqc + 0x1c0, 64, cq_record)
      .set(0x2c0, 32, umem_->umem_id);
}

Bits Queues::qp_command() const {
  mlx5dv_pd domain{};
  mlx5dv_obj objects{.pd = {device_.pd(), &domain}};
  must(mlx5dv_init_obj(&objects, MLX5DV_OBJ_PD));
  return Bits(0x500)
      .set(qpc + 0x13, 2, 3)  // migrated
      .set(qpc + 0x28, 24, domain.pdn)
      .set(qpc + 0x49, 4, log_entries)
      .set(qpc + 0x51, 4, log_entries)
      .set(qpc + 0x68, 24, uar_->page_id)
      .set(qpc + 0x3e8, 24, cq->number())
      .set(qpc + 0x4e8, 24, cq->number())
      .set(qpc + 0x500, 64, qp_record)
      .set(qpc + 0x720, 32, umem_->umem_id)
      .set(0x800, 64, receive_ring)
      .set(0x840, 32, umem_->umem_id);
}

std::uint64_t Queues::modify(Bits command) const {
  command.set(0x48, 24, qp->number());
  Bits answer;
  const int error =
      mlx5dv_devx_obj_modify(qp->handle, &command, sizeof command, &answer, sizeof answer);
  EXPECT_EQ(error, answer.status() != 0 ? EREMOTEIO : 0);
  return answer.status();
}

void Queues::connect(const QpAddress& peer) const {
  Bits context;
  context.set(qpc + 0x13, 2, 3)
      .set(qpc + 0x40, 3, device_.query_port().active_mtu)
      .set(qpc + 0xa8, 24, peer.number)
      .set(qpc + 0x38d, 6, 077)  // both retry counts
      .set(qpc + 0x490, 3, 7)    // reads, writes and atomics
      .set(qpc + 0x4a3, 5, 1)    // the RNR timer
      .set(qpc + 0x4a8, 24, peer.psn)
      .set(path + 0x30, 16, peer.port.lid)
      .set(path + 0x40, 5, 14)  // the timeout
      .set(path + 0x48, 8, device_.gid_index)
      .set(path + 0x58, 8, 64)  // the hop limit
      .set(path + 0x128, 8, device_.port.number);
  std::ranges::copy(peer.port.gid.raw, &context.bytes[(path + 0x80) / 8]);
  for (const unsigned step : {0x502, 0x503, 0x504}) EXPECT_EQ(modify(context.set(0, 16, step)), 0U);
}

std::uint32_t& Queues::record(std::size_t offset) const {
  return *reinterpret_cast<std::uint32_t*>(memory_.data() + offset);
}

void Queues::post(std::uint8_t opcode, std::uint8_t modifier,
                  const std::vector<std::uint32_t>& segments, bool rings) {
  const auto units = static_cast<std::uint32_t>(1 + segments.size() / 4);
  const auto words =
      std::vector<std::uint32_t>{std::uint32_t{modifier} << 24 | sent_ << 8 | opcode,
                                 qp->number() << 8 | units, MLX5_WQE_CTRL_CQ_UPDATE, 0} +
      segments;
  const std::size_t start = sent_ * block;
  for (std::size_t at = 0; at < words.size(); ++at) {
    record(send_ring + (start + 4 * at) % (entries * block)) = htobe32(words[at]);
  }
  sent_ += (units + 3) / 4;
  std::atomic_ref(record(qp_record + 4)).store(htobe32(sent_));
  if (!rings) return;
  std::atomic_ref(*static_cast<std::uint64_t*>(uar_->reg_addr))
      .store(memory_.word(send_ring + start % (entries * block)));
}

void Queues::receive(const ibv_sge& segment) {
  auto* entry = reinterpret_cast<mlx5_wqe_data_seg*>(memory_.data() + receive_ring);
  mlx5dv_set_data_seg(entry + received_ % entries, segment.length, segment.lkey, segment.addr);
  std::atomic_ref(record(qp_record)).store(htobe32(++received_));
}

mlx5_cqe64 Queues::next_completion() {
  auto& entry = reinterpret_cast<mlx5_cqe64*>(memory_.data())[polled_ % entries];
  const bool came = eventually([&] {
    const std::uint8_t last = std::atomic_ref(entry.op_own).load();
    return last >> 4 != MLX5_CQE_INVALID && (last & 1U) == (polled_ / entries & 1);
  });
  if (!came) give_up("no completion has come");
  const mlx5_cqe64 copy = entry;
  std::atomic_ref(record(cq_record)).store(htobe32(++polled_));
  return copy;
}

void Queues::arm() const {
  constexpr std::size_t cq_doorbell = 0x20;
  std::atomic_ref(record(cq_record + 4)).store(htobe32(polled_));
  std::atomic_ref(static_cast<std::uint64_t*>(uar_->base_addr)[cq_doorbell / 8])
      .store(htobe64(std::uint64_t{polled_} << 32 | cq->number()));
}

std::vector<std::uint32_t> words_of(const ibv_sge& segment) {
  return {segment.length, segment.lkey, static_cast<std::uint32_t>(segment.addr >> 32),
          static_cast<std::uint32_t>(segment.addr)};
}

std::vector<std::uint32_t> words_of(Remote remote) {
  return {static_cast<std::uint32_t>(remote.address >> 32),
          static_cast<std::uint32_t>(remote.address), remote.key, 0};
}

std::vector<std::uint32_t> operator+(std::vector<std::uint32_t> first,
                                     const std::vector<std::uint32_t>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace programs::devx
