#include "programs/support/target.hpp"

#include <cstring>
#include <filesystem>
#include <fstream>

namespace programs {

std::size_t count_mappings(const std::string& name, pid_t process) {
  std::ifstream maps("/proc/" + std::to_string(process) + "/maps");
  std::size_t count = 0;
  for (std::string line; std::getline(maps, line);) count += line.find(name) != std::string::npos;
  return count;
}

std::size_t count_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

ibv_wc_status Target::peer_writes(Remote where, std::size_t length, std::size_t seed) {
  return peer.run([=](Side& far) {
    fill(far.buffer.bytes(0, length), seed);
    return far.qp.execute({IBV_WR_RDMA_WRITE, {far.buffer.segment(0, length)}, where});
  });
}

bool Target::peer_reads(Remote where, std::size_t length, std::size_t seed) {
  const ibv_wc_status status = peer.run([=](Side& far) {
    std::memset(far.buffer.data(), 0, length);
    return far.qp.execute({IBV_WR_RDMA_READ, {far.buffer.segment(0, length)}, where});
  });
  EXPECT_EQ(status, IBV_WC_SUCCESS);
  return peer.holds(0, length, seed);
}

void Target::exercise(const ibv_mr& region, Bytes bytes, Caller caller) {
  const testing::ScopedTrace trace(caller.file_name(), static_cast<int>(caller.line()), "here");
  const std::size_t offset = bytes.data() - static_cast<std::uint8_t*>(region.addr);
  const std::size_t length = bytes.size();
  const Remote where = remote_of(region) + static_cast<std::int64_t>(offset);
  const ibv_sge segment = segment_of(region, offset, length);

  ASSERT_EQ(peer_writes(where, length, 101), IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(bytes, 101));
  fill(bytes, 102);
  EXPECT_TRUE(peer_reads(where, length, 102));

  fill(bytes, 103);
  ASSERT_EQ(side.qp.execute({IBV_WR_RDMA_WRITE, {segment}, peer.remote()}), IBV_WC_SUCCESS);
  EXPECT_TRUE(peer.holds(0, length, 103));

  side.qp.receive({segment});
  peer.run([=](Side& far) {
    fill(far.buffer.bytes(0, length), 104);
    EXPECT_EQ(far.qp.execute({.local = {far.buffer.segment(0, length)}}), IBV_WC_SUCCESS);
  });
  EXPECT_EQ(side.qp.received().status, IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(bytes, 104));
}

}  // namespace programs
