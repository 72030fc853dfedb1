// The connection manager's formats, against what Linux 6.12 sent between two Soft-RoCE hosts.
#include "wire/cm_messages.hpp"

#include <gtest/gtest.h>

#include "wire/path_record.hpp"

namespace softhca::wire::cm_messages_test {
namespace {

// Each is a whole MAD less its trailing zeros.
constexpr std::string_view linux_req =
    "0107020300000000000000021d5e1862001000000000000062185e1d000000000000000001061c0600d9c3ff"
    "fee5d5b500000000000000000000220100000001000000a027e891a7ffff37f0ffffffff0000000000000000"
    "0000ffffc000020100000000000000000000ffffc000020290d6b00000400088000000000000000000000000"
    "00000000000000000000000000000000000000000000000000000000000000000040cdfb0000000000000000"
    "00000000c0000201000000000000000000000000c0000202";
constexpr std::string_view linux_rep =
    "0107020300000000000000021d5e186200130000000000002cc5815b62185e1d000000000000220000000000"
    "d776e900010178e000a829fffe61a11a";
constexpr std::string_view linux_rtu =
    "0107020300000000000000021d5e1862001400000000000062185e1d2cc5815b";
constexpr std::string_view linux_dreq =
    "0107020300000000000000021d5e1862001500000000000062185e1d2cc5815b000022";
constexpr std::string_view linux_drep =
    "0107020300000000000000021d5e186200160000000000002cc5815b62185e1d";
constexpr std::string_view linux_rej =
    "0107020300000000000000021d5e186000120000000000000000000060185e1d00000008";
constexpr std::string_view linux_sidr_req =
    "0107020300000000000000021d5e1861001700000000000061185e1dffff00000000000001111c060040848f"
    "000000000000000000000000c0000201000000000000000000000000c0000202";
constexpr std::string_view linux_sidr_rep =
    "0107020300000000000000021d5e1861001800000000000061185e1d00000000000024000000000001111c06"
    "01234567";
constexpr std::string_view linux_ipv6_req =
    "0107020300000000000000021d5e1863001000000000000063185e1d000000000000000001061c0600d9c3ff"
    "fee5d5b500000000000000000000230100000001000000a0a43ceda7ffff37f0ffffffff20010db800000000"
    "000000000000000120010db800000000000000000000000290ec000000400088000000000000000000000000"
    "00000000000000000000000000000000000000000000000000000000000000000060ce0620010db800000000"
    "000000000000000120010db8000000000000000000000002";

template <class Array = Mad>
Array from_hex(std::string_view hex) {
  Array bytes{};
  for (std::size_t i = 0; i < hex.size() / 2; ++i) {
    bytes.at(i) = static_cast<std::byte>(std::stoi(std::string(hex.substr(2 * i, 2)), nullptr, 16));
  }
  return bytes;
}

template <class Body>
Body decoded(const Mad& mad) {
  return std::get<Body>(decode_cm(mad).value().body);
}

Gid documentation_host(std::uint8_t last) {
  return {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, last}};
}

TEST(CmMessages, EachOfLinuxsMessagesIsWrittenBackByteForByte) {
  for (const auto hex : {linux_req, linux_rep, linux_rtu, linux_dreq, linux_drep, linux_rej,
                         linux_sidr_req, linux_sidr_rep, linux_ipv6_req}) {
    EXPECT_EQ(encode(decode_cm(from_hex(hex)).value()), from_hex(hex)) << hex;
  }
}

TEST(CmMessages, ARequestTellsTheQpThePathAndTheAddresses) {
  const auto req = decoded<Req>(from_hex(linux_req));
  EXPECT_EQ(req.local_id, CommId{0x62185e1d});
  EXPECT_EQ(req.service, 0x01060000U + 7174);
  EXPECT_EQ(req.guid, Guid{0x00d9c3fffee5d5b5});
  EXPECT_EQ(req.qp, Qpn{0x22});
  EXPECT_EQ(req.starting_psn, Psn(0x27e891));
  EXPECT_EQ(req.transport, TransportService::rc);
  EXPECT_EQ(req.mtu, Mtu::bytes_1024);
  EXPECT_EQ(req.responder_resources, 1);
  EXPECT_EQ(req.retry_count, 7);
  EXPECT_EQ(req.remote_response_timeout, 20);
  EXPECT_EQ(req.max_cm_retries, 15);
  EXPECT_EQ(req.primary.remote_gid, documentation_host(2));
  EXPECT_EQ(req.primary.flow_label, 0x90d6bU);
  EXPECT_EQ(req.primary.hop_limit, 64);
  EXPECT_EQ(req.primary.ack_timeout, 17);
  const IpCmHeader header{false, 0xcdfb, documentation_host(1), documentation_host(2)};
  EXPECT_EQ(decode_ip_cm(req.private_data), header);
  EXPECT_TRUE(std::ranges::equal(encode(header), ByteView(req.private_data).first(36)));
}

TEST(CmMessages, AnIpv6HeaderHoldsWholeAddresses) {
  const auto req = decoded<Req>(from_hex(linux_ipv6_req));
  EXPECT_EQ(decode_ip_cm(req.private_data),
            (IpCmHeader{true, 0xce06, req.primary.local_gid, req.primary.remote_gid}));
}

TEST(CmMessages, AnswersTellTheirOutcome) {
  const auto rep = decoded<Rep>(from_hex(linux_rep));
  EXPECT_EQ(rep.remote_id, CommId{0x62185e1d});
  EXPECT_EQ(rep.starting_psn, Psn(0xd776e9));
  EXPECT_EQ(rep.target_ack_delay, 15);
  EXPECT_EQ(rep.rnr_retry_count, 7);
  EXPECT_EQ(rep.guid, Guid{0x00a829fffe61a11a});
  EXPECT_EQ(decoded<Dreq>(from_hex(linux_dreq)).remote_qp, rep.qp);
  EXPECT_EQ(decoded<Rej>(from_hex(linux_rej)).reason, RejectReason::invalid_service_id);
  const auto sidr = decoded<SidrRep>(from_hex(linux_sidr_rep));
  EXPECT_EQ(sidr.status, SidrStatus::success);
  EXPECT_EQ(sidr.qp, Qpn{0x24});
  EXPECT_EQ(sidr.qkey, Qkey{0x01234567});
}

TEST(CmMessages, PrivateDataEndsWithTheMad) {
  const auto ends_with_marker = [](auto body) {
    body.private_data.back() = std::byte{0x5a};
    return encode({.body = body}).back() == std::byte{0x5a};
  };
  EXPECT_TRUE(ends_with_marker(Req{}));
  EXPECT_TRUE(ends_with_marker(Rep{}));
  EXPECT_TRUE(ends_with_marker(Rej{}));
  EXPECT_TRUE(ends_with_marker(SidrReq{}));
  EXPECT_TRUE(ends_with_marker(SidrRep{}));
}

TEST(CmMessages, AReplysVendorLiesInThreePlaces) {
  const Mad mad = encode({.body = Rep{.vendor = 0x0002c9}});
  EXPECT_EQ(mad[mad_header_size + 19], std::byte{0x02});
  EXPECT_EQ(mad[mad_header_size + 23], std::byte{0xc9});
  EXPECT_EQ(decoded<Rep>(mad).vendor, 0x0002c9U);
}

TEST(CmMessages, AnotherVersionClassMethodOrAttributeIsNotDecoded) {
  for (const std::size_t byte : {0, 1, 2, 3, 16, 17}) {
    Mad mad = from_hex(linux_req);
    mad.at(byte) ^= std::byte{0x40};
    EXPECT_FALSE(decode_cm(mad)) << byte;
  }
  EXPECT_FALSE(decode_ip_cm(from_hex("0140")));
  EXPECT_FALSE(decode_ip_cm(from_hex("0050")));
  EXPECT_FALSE(decode_ip_cm(from_hex<ByteField<35>>("0040")));
}

TEST(PathRecord, HasTheSubnetAdministratorsLayout) {
  const PathRecord path{.service = 0x01061c06,
                        .destination = documentation_host(2),
                        .source = documentation_host(1),
                        .destination_lid = Lid{4},
                        .source_lid = Lid{3},
                        .flow_label = 0xabcde,
                        .hop_limit = 64,
                        .traffic_class = 0x20,
                        .service_level = 5,
                        .mtu = Mtu::bytes_2048,
                        .rate = 12,
                        .packet_lifetime = 16};
  const auto packed = from_hex<PackedPathRecord>(
      "0000000001061c0600000000000000000000ffffc000020200000000000000000000ffffc0000201"
      "000400030abcde402080ffff0005848c90");
  EXPECT_EQ(pack(path), packed);
  EXPECT_EQ(unpack(packed), path);
}

}  // namespace
}  // namespace softhca::wire::cm_messages_test
