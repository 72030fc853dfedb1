// Captures of a whole fabric, as tshark reads them.
#include <gmock/gmock.h>

#include <cstdio>

#include "simulation/testbed.hpp"

namespace softhca::testbed::capture_test {
namespace {

using Lines = std::vector<std::string>;

class Capture : public testing::Test {
 protected:
  ~Capture() override { std::remove(path.c_str()); }

  FabricOptions options() const {
    FabricOptions two = two_adapters();
    two.capture = path;
    return two;
  }

  /// For each packet, these fields with spaces between.
  Lines dissect(const Lines& fields) const {
    std::string command = "tshark -r '" + path + "' -T fields -E separator=/s 2>/dev/null";
    for (const std::string& field : fields) command += " -e " + field;
    std::FILE* output = ::popen(command.c_str(), "r");
    Lines lines;
    for (std::array<char, 1000> line; std::fgets(line.data(), line.size(), output) != nullptr;) {
      std::string& text = lines.emplace_back(line.data());
      // tshark 4.4 puts one before each separator inside a field.
      std::erase(text, '\\');
      text.erase(text.find_last_not_of(" \n") + 1);
    }
    EXPECT_EQ(::pclose(output), 0) << command;
    return lines;
  }

  const std::string path = testing::TempDir() + "softhca-capture-" + std::to_string(::getpid());
};

/// Returns the opcodes that this should put on the link.
std::vector<int> send_every_kind(const Testbed& bed, PortNumber port,
                                 std::optional<std::uint8_t> gid_index) {
  const Node &a = bed.a, &b = bed.b;
  const Address there = bed.a_to_b(port, gid_index);
  const Address back = must(b.port(port).address_of(a.port(port), gid_index));
  const auto connect = [&](const QueuePair& from, const QueuePair& to) {
    must(from.make_ready({.address = there, .destination = to.number(), .rnr_retry_count = 0}));
    must(to.make_ready({.address = back, .destination = from.number()}));
  };
  const XrcDomain xrc = must(b.adapter.create_xrc_domain());
  const SharedReceiveQueue srq = must(b.domain.create_srq({.xrc_domain = xrc, .cq = b.cq}));
  const auto post = [&](const QueuePair& qp, Opcode opcode, std::uint32_t length) {
    SendRequest request{1, opcode, a.at(0, length), b.memory.remote(0)};
    request.srq = srq.number();
    must(qp.post_send(request));
    return a.next().status;
  };

  std::vector<int> opcodes;
  for (const auto& kind :
       {std::pair{QpType::rc, 0x00}, {QpType::uc, 0x20}, {QpType::xrc_initiator, 0xa0}}) {
    const QpType type = kind.first;
    const QueuePair from = a.qp(type);
    const QueuePair to = type == QpType::xrc_initiator ? must(xrc.create_target()) : b.qp(type);
    connect(from, to);
    const auto expect = [&](Opcode opcode, std::uint32_t length, const std::vector<int>& packets) {
      const ReceiveRequest receive{1, b.at(0, 4096)};
      if (transport::traits(opcode).consumes_receive) {
        must(type == QpType::xrc_initiator ? srq.post_receive(receive) : to.post_receive(receive));
      }
      EXPECT_EQ(post(from, opcode, length), Status::success);
      for (const int packet : packets) {
        if (packet != 17 || type != QpType::uc) opcodes.push_back(kind.second + packet);
      }
    };
    expect(Opcode::send, 3000, {0, 1, 2, 17});
    expect(Opcode::send_with_immediate, 2000, {0, 3, 17});
    expect(Opcode::send, 61, {4, 17});
    expect(Opcode::send_with_immediate, 61, {5, 17});
    expect(Opcode::write, 3000, {6, 7, 8, 17});
    expect(Opcode::write_with_immediate, 2000, {6, 9, 17});
    expect(Opcode::write, 61, {10, 17});
    expect(Opcode::write_with_immediate, 61, {11, 17});
    if (type == QpType::uc) continue;
    expect(Opcode::read, 3000, {12, 13, 14, 15});
    expect(Opcode::read, 61, {12, 16});
    expect(Opcode::compare_and_swap, 8, {19, 18});
    expect(Opcode::fetch_and_add, 8, {20, 18});
  }
  const QueuePair datagrams = a.ready_qp({.type = QpType::ud}, port);
  for (const Opcode opcode : {Opcode::send, Opcode::send_with_immediate}) {
    must(datagrams.post_send(
        {.opcode = opcode, .segments = a.at(0, 61), .to = {there, Qpn{0x999}}, .signaled = false}));
    opcodes.push_back(opcode == Opcode::send ? 0x64 : 0x65);
  }
  static_cast<void>(b.completions());
  return opcodes;
}

TEST_F(Capture, TsharkFindsTheRightOpcodesOnEveryKindOfLink) {
  struct Link {
    PortNumber port;
    std::optional<std::uint8_t> gid_index;
    std::string fields;
  };
  Lines expected;
  {
    const Testbed bed(options());
    bed.a.write(0, std::string(4096, 'x'));
    for (const Link& link : {Link{infiniband, {}, "0x02"},
                             {infiniband, 0, "0x03"},
                             {ethernet, 0, " 0x8915"},
                             {ethernet, 1, " 0x86dd"},
                             {ethernet, 3, " 0x0800"}}) {
      for (const int opcode : send_every_kind(bed, link.port, link.gid_index)) {
        expected.push_back(std::to_string(opcode) + " " + link.fields);
      }
    }
  }
  EXPECT_EQ(dissect({"infiniband.bth.opcode", "infiniband.lrh.lnh", "eth.type", "_ws.malformed"}),
            expected);
}

TEST_F(Capture, ShowsFieldsFaultsRefusalsAndRawFrames) {
  {
    const Testbed bed(options());
    bed.fabric.add_fault("drop,nth=1").value();
    const Pair pair = bed.pair(QpType::rc, {.send_psn = Psn(500)});
    must(pair.a.post_send({1, Opcode::write, bed.a.at(0, 8), {RemoteAddress{64}, Rkey{0xbad}}}));
    EXPECT_EQ(bed.a.next().status, Status::remote_access_error);

    std::string frame(9000, '\0');
    frame.replace(12, 2, "\x88\xb5");
    bed.a.write(0, frame);
    must(bed.a.ready_qp({.type = QpType::raw_packet}, ethernet)
             .post_send({.segments = bed.a.at(0, 9000)}));
  }
  EXPECT_THAT(
      dissect({"frame.interface_name", "frame.time_relative", "frame.len", "infiniband.bth.psn",
               "infiniband.reth.r_key", "infiniband.aeth.syndrome", "eth.type", "frame.comment"}),
      testing::ElementsAre(
          "mlx4_0:1 0.000000000 50 500 0x00000bad   dropped by fault 1 (drop,nth=1)",
          "mlx4_0:1 0.067108864 50 500 0x00000bad", "mlx4_1:1 0.067108864 30 500  98",
          "mlx4_0:2 0.067108864 9000    0x88b5"));
}

}  // namespace
}  // namespace softhca::testbed::capture_test
