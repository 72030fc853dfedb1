// The records that answer a query to the subnet administrator.
#pragma once

#include "softhca/reason.hpp"
#include "wire/administration.hpp"

namespace softhca::subnet {

using wire::AdministrationStatus;

template <class Value = void>
using OrRefusal = tl::expected<Value, AdministrationStatus>;

struct Query {
  std::uint64_t components = 0;
  std::uint32_t modifier = 0;
  /// It has an SM_Key, and so may see who is in a multicast group.
  bool trusted = false;
  ByteView record;

  [[nodiscard]] bool has(std::uint64_t wanted) const { return (components & wanted) == wanted; }
};

/// Keeps the records whose components equal those that a query names.
class Selection {
 public:
  /// More make a query fail.
  static constexpr std::size_t max_records = 1U << 17;

  explicit Selection(const Query& query) : query_(query), compared_(query.components) {}

  [[nodiscard]] const Query& query() const { return query_; }
  /// The caller has its own rule for these.
  void ignore(std::uint64_t components) { compared_ &= ~components; }

  /// `layout(io)` lists the record's components.
  void offer(auto layout) {
    if (widths_.empty()) {
      wire::FieldWidths fields;
      layout(fields);
      set_widths(std::move(fields.widths));
    }
    std::array<std::byte, wire::mad_size - wire::record_offset> record{};
    wire::FieldWriter writer(record);
    layout(writer);
    if (matches(record)) add(std::span(record).first(stride_));
  }
  /// Without comparing. Its size is a multiple of 8.
  void add(ByteView record);

  [[nodiscard]] std::size_t size() const { return count_; }
  [[nodiscard]] std::size_t stride() const { return stride_; }
  [[nodiscard]] ByteView records() const { return records_; }

 private:
  void set_widths(std::vector<unsigned> widths);
  [[nodiscard]] bool matches(ByteView record) const;

  const Query& query_;
  std::uint64_t compared_;
  std::vector<unsigned> widths_;
  std::size_t stride_ = 0;
  std::size_t count_ = 0;
  Bytes records_;
};

/// The best MTU or rate up to `most` that a request accepts, if there is one.
std::optional<Mtu> choose_mtu(const wire::Selected& asked, Mtu most);
std::optional<std::uint8_t> choose_rate(const wire::Selected& asked, std::uint8_t most);
/// As near to the `usual` one as the request accepts.
std::optional<std::uint8_t> choose_lifetime(const wire::Selected& asked, std::uint8_t usual);

/// What a request that does not name one accepts.
inline constexpr wire::Selected whatever{wire::Selected::Selector::best};
/// A packet lives at most 4.096 µs × 2^this.
inline constexpr std::uint8_t packet_lifetime = 16;

}  // namespace softhca::subnet
