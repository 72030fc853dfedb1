// The firmware's commands and answers, which are big-endian bit fields. Places count in bits.
#pragma once

#include "base/result.hpp"
#include "wire/bit_fields.hpp"

namespace softhca::model::mlx5::devx {

struct Field {
  unsigned at, width;
};

/// A command, or a part of one. What lies beyond its end reads as 0.
class Fields {
 public:
  explicit Fields(ByteView bytes) : bytes_(bytes) {}

  [[nodiscard]] std::uint64_t long_word(Field field) const {
    std::uint64_t value = 0;
    if (field.at + field.width > bytes_.size() * 8) return 0;
    wire::FieldReader reader(bytes_);
    reader.reserved(field.at);
    reader.field(value, field.width);
    return value;
  }
  template <class Number = std::uint32_t>
  [[nodiscard]] Number get(Field field) const {
    return static_cast<Number>(long_word(field));
  }
  [[nodiscard]] bool is(Field field) const { return long_word(field) != 0; }
  [[nodiscard]] Fields from(unsigned at) const { return Fields(bytes(at)); }
  [[nodiscard]] ByteView bytes(unsigned at) const {
    return bytes_.subspan(std::min<std::size_t>(at / 8, bytes_.size()));
  }
  [[nodiscard]] Result<> reaches(unsigned end) const {
    if (bytes_.size() * 8 >= end) return {};
    return refuse(reasons::ShortCommand{static_cast<std::uint32_t>(bytes_.size()), end / 8});
  }

 private:
  ByteView bytes_;
};

/// Fills in zeroed bytes, which grow as needed.
class Answer {
 public:
  explicit Answer(Bytes& bytes, unsigned start = 0) : bytes_(bytes), start_(start) {}

  template <class Number>
  const Answer& set(Field field, Number value) const {
    const unsigned at = start_ + field.at;
    bytes_.resize(std::max<std::size_t>(bytes_.size(), (at + field.width + 7) / 8));
    wire::FieldWriter writer(bytes_);
    writer.reserved(at);
    if constexpr (std::is_same_v<Number, Gid>) {
      writer.field(value);
    } else {
      writer.field(value, field.width);
    }
    return *this;
  }
  [[nodiscard]] Answer from(unsigned at) const { return Answer(bytes_, start_ + at); }

 private:
  Bytes& bytes_;
  unsigned start_;
};

enum class Command : std::uint16_t {
  query_hca_cap = 0x100,
  create_mkey = 0x200,
  create_cq = 0x400,
  create_qp = 0x500,
  reset_to_init = 0x502,
  init_to_rtr = 0x503,
  rtr_to_rts = 0x504,
  rts_to_rts = 0x505,
  sqe_to_rts = 0x506,
  to_error = 0x507,
  to_reset = 0x50a,
  query_qp = 0x50b,
  sqd_to_rts = 0x50c,
  init_to_init = 0x50e,
  create_psv = 0x600,
  create_dct = 0x710,
  query_hca_vport_context = 0x762,
  alloc_pd = 0x800,
  query_lag = 0x842,
  create_tir = 0x900,
  create_rmp = 0x90c,
  alloc_flow_counter = 0x939,
  create_general_object = 0xa00,
};

/// How every command and every answer starts.
namespace head {
inline constexpr Field opcode{0x0, 16}, modifier{0x30, 16};
inline constexpr Field status{0x0, 8}, syndrome{0x20, 32};
/// Of the object that is made or meant.
inline constexpr Field number{0x48, 24};
inline constexpr unsigned end = 0x80;
}  // namespace head

/// Where the commands with a context end, before their list of pages.
inline constexpr unsigned context_command_end = 0x880;

/// A primary or alternate path.
namespace ads {
inline constexpr Field pkey_index{0x10, 16}, has_grh{0x28, 1}, path_bits{0x29, 7}, lid{0x30, 16},
    timeout{0x40, 5}, gid_index{0x48, 8}, hop_limit{0x58, 8}, traffic_class{0x64, 8},
    flow_label{0x6c, 20}, gid{0x80, 128}, dscp{0x10a, 6}, priority{0x121, 3},
    service_level{0x124, 4}, port{0x128, 8};
}

namespace qpc {
/// In a command, which names the optional fields that it sets before that.
inline constexpr unsigned start = 0xc0;
inline constexpr Field options{0x80, 32}, umem_offset{0x800, 64}, umem{0x840, 32};

inline constexpr Field state{0x0, 4}, service{0x8, 8}, migration{0x13, 2}, signed_entries{0x20, 1},
    blocks_own_multicast{0x21, 1}, domain{0x28, 24}, mtu{0x40, 3}, log_max_message{0x43, 5},
    log_receives{0x49, 4}, log_receive_units{0x4d, 3}, no_send_queue{0x50, 1},
    log_send_blocks{0x51, 4}, without_record{0x80, 2}, user_index{0x88, 24}, destination{0xa8, 24},
    log_initiator_depth{0x388, 3}, retry_count{0x38d, 3}, rnr_retry_count{0x390, 3},
    send_psn{0x3c8, 24}, send_cq{0x3e8, 24}, log_responder_depth{0x488, 3}, remote_read{0x490, 1},
    remote_write{0x491, 1}, remote_atomic{0x492, 1}, min_rnr_timer{0x4a3, 5},
    receive_psn{0x4a8, 24}, receive_cq{0x4e8, 24}, record_offset{0x500, 64}, qkey{0x540, 32},
    receive_kind{0x565, 3}, srq{0x568, 24}, record_umem{0x720, 32};
inline constexpr unsigned path = 0xc0, alternate_path = 0x220;

inline constexpr std::array<std::pair<std::uint8_t, QpType>, 6> services{
    {{0, QpType::rc},
     {1, QpType::uc},
     {2, QpType::ud},
     {3, QpType::xrc_initiator},
     {3, QpType::xrc_target},
     {5, QpType::dc_initiator}}};
enum class Receives : std::uint8_t { own = 0, shared = 1, none = 3 };
}  // namespace qpc

namespace cqc {
inline constexpr unsigned start = 0x80;
inline constexpr Field umem_offset{0x280, 64}, umem{0x2c0, 32};

inline constexpr Field log_entry_blocks{0x8, 3}, collapsed{0xb, 1}, ignores_overrun{0xe, 1},
    record_umem{0x20, 32}, timestamp_format{0x5e, 2}, log_size{0x63, 5}, period{0x84, 12},
    most_held{0x90, 16}, record_offset{0x1c0, 64};
}  // namespace cqc

/// An RMP is an SRQ.
namespace rmpc {
inline constexpr Field without_links{0x120, 1};
/// Its work queue, in the command.
inline constexpr unsigned start = 0x280;

inline constexpr Field kind{0x0, 4}, limit{0x30, 16}, domain{0x48, 24}, record_offset{0x80, 64},
    log_stride{0x10c, 4}, log_size{0x11b, 5}, record_umem{0x140, 32}, umem{0x160, 32},
    umem_offset{0x180, 64};
enum class Kind : std::uint8_t { list, cyclic };
}  // namespace rmpc

namespace dctc {
inline constexpr unsigned start = 0x80, end = 0x280;
inline constexpr Field user_index{0x28, 24}, cq{0x48, 24}, remote_read{0x6c, 1},
    remote_write{0x6d, 1}, remote_atomic{0x6e, 1}, min_rnr_timer{0x93, 5}, srq{0xa8, 24},
    domain{0xc8, 24}, key{0x100, 64}, mtu{0x145, 3}, port{0x148, 8}, pkey_index{0x150, 16};
}  // namespace dctc

namespace mkc {
inline constexpr unsigned start = 0x80;
inline constexpr Field part_count{0x300, 32};

inline constexpr Field is_free{0x1, 1}, high_mode{0x3, 3}, changeable{0x10, 1},
    remote_atomic{0x11, 1}, remote_write{0x12, 1}, remote_read{0x13, 1}, local_write{0x14, 1},
    low_mode{0x16, 2}, tag{0x38, 8}, has_signature{0x61, 1}, peers_invalidate{0x67, 1},
    domain{0x68, 24}, iova{0x80, 64}, length{0xc0, 64}, capacity{0x1a0, 32},
    log_part_length{0x1db, 5};
/// KLM and KSM: each part has its own length, or all have the same.
enum class Mode : std::uint8_t { list = 2, even_list = 3 };
}  // namespace mkc

namespace general_object {
inline constexpr Field log_count{0x63, 5};
inline constexpr std::uint32_t reserved_qp_numbers = 0x2c;
inline constexpr std::uint32_t log_reserved_qp_numbers = 6;
}  // namespace general_object

}  // namespace softhca::model::mlx5::devx
