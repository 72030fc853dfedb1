// The packet codec against Soft-RoCE's captures, and against itself for what those lack.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "transport/packets.hpp"
#include "wire/frame.hpp"

namespace softhca::wire::packet_test {
namespace {

std::vector<Bytes> frames_in(const std::filesystem::path& capture) {
  constexpr std::streamoff file_header_size = 24;
  std::ifstream file(capture, std::ios::binary);
  file.seekg(file_header_size);
  std::vector<Bytes> frames;
  std::array<std::uint32_t, 4> header;
  while (file.read(reinterpret_cast<char*>(header.data()), sizeof header)) {
    file.read(reinterpret_cast<char*>(frames.emplace_back(header[2]).data()), header[2]);
  }
  return frames;
}

std::vector<Bytes> frames_of(const std::string& name) {
  return frames_in(CAPTURES "/" + name + ".pcap");
}

void for_each_captured(const std::function<void(const Bytes&, const Frame&)>& check) {
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator(CAPTURES)) {
    if (entry.path().extension() != ".pcap") continue;
    for (const Bytes& bytes : frames_in(entry)) {
      SCOPED_TRACE(entry.path().filename().string() + ", packet " + std::to_string(++count));
      const auto frame = decode_frame(bytes, LinkLayer::ethernet);
      ASSERT_TRUE(frame) << name_of(frame.error());
      check(bytes, *frame);
    }
  }
  EXPECT_EQ(count, 157);
}

Packet captured(const std::string& name, std::size_t index) {
  return decode_frame(frames_of(name).at(index), LinkLayer::ethernet).value().packet;
}

Icrc as_a_socket_sees(const Envelope& envelope) {
  return Icrc::over_udp(envelope.source.gid, envelope.global->destination,
                        envelope.udp_source_port);
}

Packet through_the_transport(const Packet& packet, ByteView payload) {
  const memory::Extent extent = memory::extent_of(payload.data(), payload.size());
  const transport::Addressing to{packet.service, packet.pkey, packet.destination_qp,
                                 packet.source_qp};
  return is_response(packet.operation)
             ? transport::packet_of(transport::answer_of(packet, extent, 1024), to)
             : transport::packet_of(transport::burst_of(packet, extent, 1024), to);
}

Bytes from_hex(std::string_view text) {
  Bytes bytes;
  for (; !text.empty(); text.remove_prefix(2)) {
    bytes.push_back(std::byte(std::stoi(std::string(text.substr(0, 2)), nullptr, 16)));
  }
  return bytes;
}

const Gid ipv4{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 1}};
const Gid ipv6{{0x20, 0x01, 0x0d, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}};

Envelope on_ethernet(const Gid& gid, GidType type, std::uint16_t vlan = no_vlan) {
  return {.link_layer = LinkLayer::ethernet,
          .destination_mac = {2, 0, 0, 0, 0, 2},
          .source = {gid, type, vlan, {2, 0, 0, 0, 0, 1}},
          .global = GlobalRoute{.destination = gid, .hop_limit = 64, .traffic_class = 8}};
}

std::vector<Envelope> every_envelope() {
  const Envelope local{.service_level = 3, .destination_lid = Lid{2}, .source_lid = Lid{1}};
  Envelope global = local;
  global.source.gid = ipv6;
  global.global = GlobalRoute{.destination = ipv6, .flow_label = 0x12345};
  return {local,
          global,
          on_ethernet(ipv6, GidType::roce_v1),
          on_ethernet(ipv4, GidType::roce_v1, 7),
          on_ethernet(ipv4, GidType::roce_v2),
          on_ethernet(ipv6, GidType::roce_v2, 7)};
}

TEST(Captures, EachPacketPassesTheIcrcAndEncodesToTheSameBytes) {
  for_each_captured(
      [](const Bytes& bytes, const Frame& frame) { EXPECT_EQ(encode_frame(frame), bytes); });
}

TEST(Captures, AReceiverThatSeesOnlyTheUdpPayloadFindsTheId) {
  for_each_captured([](const Bytes& bytes, const Frame& frame) {
    const ByteView packet = ByteView(bytes).last(packet_size(frame.packet));
    EXPECT_EQ(as_a_socket_sees(frame.envelope).recover_id(packet), frame.envelope.ipv4_id);
  });
}

TEST(Captures, HeadersAndPayloadThatLieApartGetTheSameTrailer) {
  for_each_captured([](const Bytes& bytes, const Frame& frame) {
    std::array<std::byte, max_transport_headers> headers;
    const std::uint32_t size = encode_headers(frame.packet, headers.data());
    const Trailer trailer =
        as_a_socket_sees(frame.envelope)
            .trailer({headers.data(), size}, frame.payload, frame.envelope.ipv4_id);
    EXPECT_TRUE(std::ranges::equal(trailer.view(), ByteView(bytes).last(trailer.size)));
  });
}

TEST(Captures, EachPacketBecomesABurstOrAnswerAndThenItselfAgain) {
  for_each_captured([](const Bytes& /*bytes*/, const Frame& frame) {
    Packet expected = frame.packet;
    // Soft-RoCE asks for acknowledgements on services that have none.
    if (expected.service != Service::rc) expected.wants_ack = false;
    EXPECT_EQ(through_the_transport(frame.packet, frame.payload), expected);
  });
}

TEST(Captures, FieldsHaveTheValuesThatWereSent) {
  const Packet write = captured("rc-write-imm", 0);
  EXPECT_EQ(write.operation, Operation::write_only_with_immediate);
  EXPECT_EQ(write.psn, Psn(0x100));
  EXPECT_EQ(write.immediate, 0x12345678);
  EXPECT_EQ(write.length, 61);
  EXPECT_EQ(write.payload_size, 61);
  EXPECT_EQ(captured("ud", 0).qkey, Qkey{0x11111111});
  EXPECT_EQ(captured("rc-faa", 2).swap_or_add, 0x100);
  EXPECT_EQ(captured("rc-faa", 3).original, captured("rc-faa", 1).original + 1);

  using Kind = transport::Answer::Kind;
  const memory::Extent nothing{};
  const auto answer = [&](const char* name) {
    return transport::answer_of(captured(name, 1), nothing, 1024);
  };
  EXPECT_EQ(answer("rc-rnr").kind, Kind::receiver_not_ready);
  EXPECT_EQ(answer("rc-rnr").rnr_timer, 0x1a);
  EXPECT_EQ(answer("rc-nak-access").kind, Kind::access_error);
  EXPECT_EQ(answer("rc-nak-length").kind, Kind::operation_error);
}

TEST(Packet, AnInfinibandPacketHasTheKnownIcrcAndVcrc) {
  const Bytes bytes = from_hex(
      "7012375c000e17d20a2024870087b1b3000dec2a01710a1c015d400238f27a050000000e"
      "bb884d85fd5cfba4728bc0690ed400009625b75a");
  const auto frame = decode_frame(bytes, LinkLayer::infiniband);
  ASSERT_TRUE(frame) << name_of(frame.error());
  EXPECT_EQ(frame->packet.operation, Operation::write_only);
  EXPECT_EQ(encode_frame(*frame), bytes);
  EXPECT_EQ(to_bytes(vcrc_of(bytes)), from_hex("45fa"));
}

TEST(Packet, EveryOpcodeSurvivesEveryEnvelopeAndTheTransport) {
  std::map<Service, int> opcodes;
  for (unsigned opcode = 0; opcode < 256; ++opcode) {
    const Packet bare{.service = Service(opcode & 0xe0), .operation = Operation(opcode & 0x1f)};
    // RD's opcodes stand for SRD in captures, and are never decoded.
    if (!exists(bare.service, bare.operation) || bare.service == Service::rd) continue;
    SCOPED_TRACE(opcode);
    ++opcodes[bare.service];
    Bytes bytes(packet_size(bare));
    encode_headers(bare, bytes.data());
    for (std::size_t i = bth_size; i < bytes.size(); ++i) bytes[i] = std::byte(i % 16);
    const Packet packet = through_the_transport(decode_packet(bytes).value(), {});
    EXPECT_EQ(packet.opcode(), opcode);
    EXPECT_EQ(through_the_transport(packet, {}), packet);
    for (const Envelope& envelope : every_envelope()) {
      const auto frame = decode_frame(encode_frame({envelope, packet}), envelope.link_layer);
      ASSERT_TRUE(frame) << name_of(frame.error());
      EXPECT_EQ(frame->envelope, envelope);
      EXPECT_EQ(frame->packet, packet);
    }
  }
  EXPECT_EQ(opcodes,
            (std::map<Service, int>{
                {Service::rc, 27}, {Service::uc, 12}, {Service::ud, 2}, {Service::xrc, 27}}));
}

TEST(Packet, TheIcrcIgnoresWhatRoutersChange) {
  const Packet packet{.operation = Operation::send_only};
  for (Envelope envelope : every_envelope()) {
    const Bytes before = encode_frame({envelope, packet});
    envelope.virtual_lane = 5;
    if (envelope.global) {
      envelope.destination_lid = Lid{9};
      envelope.global = {envelope.global->destination, 0xabcde, 0, 1, 0xfc};
    }
    const Bytes after = encode_frame({envelope, {.operation = packet.operation, .congestion = 3}});
    EXPECT_TRUE(std::ranges::equal(ByteView(before).last(4), ByteView(after).last(4)));
  }
}

TEST(Packet, AFlippedBitFailsTheIcrcEvenWithoutTheId) {
  const Bytes original = frames_of("rc-write").at(2);
  const Frame frame = decode_frame(original, LinkLayer::ethernet).value();
  const std::size_t size = packet_size(frame.packet);
  for (std::size_t bit = 0; bit < size * 8; ++bit) {
    if (bit / 8 == 4) continue;
    Bytes bytes = original;
    std::span(bytes).last(size)[bit / 8] ^= std::byte(1 << bit % 8);
    EXPECT_FALSE(decode_frame(bytes, LinkLayer::ethernet)) << bit;
    EXPECT_FALSE(as_a_socket_sees(frame.envelope).recover_id(ByteView(bytes).last(size))) << bit;
  }
}

TEST(Packet, MalformedBytesAreRefusedWithTheirDefect) {
  const auto defect_of = [](std::uint8_t opcode, std::uint8_t flags, std::size_t size) {
    Bytes bytes(size);
    bytes[0] = std::byte{opcode};
    bytes[1] = std::byte{flags};
    const auto packet = decode_packet(bytes);
    return packet ? "none" : name_of(packet.error());
  };
  EXPECT_EQ(defect_of(0x04, 0, 16), "none");
  EXPECT_EQ(defect_of(0x04, 0, 15), "truncated");
  EXPECT_EQ(defect_of(0x04, 0x10, 16), "truncated");
  EXPECT_EQ(defect_of(0x0a, 0, 28), "truncated");
  EXPECT_EQ(defect_of(0x04, 0, 18), "bad length");
  EXPECT_EQ(defect_of(0x04, 0, 16 + 4100), "bad length");
  EXPECT_EQ(defect_of(0x11, 0, 24), "bad length");
  EXPECT_EQ(defect_of(0x04, 1, 16), "unknown version");
  EXPECT_EQ(defect_of(0x2c, 0, 32), "unknown opcode");
  EXPECT_EQ(defect_of(0x44, 0, 32), "unknown opcode");
}

}  // namespace
}  // namespace softhca::wire::packet_test
