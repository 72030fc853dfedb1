#include "subnet/rmpp.hpp"

#include "base/result.hpp"

namespace softhca::subnet {
namespace {

using wire::RmppHeader;
using Type = RmppHeader::Type;

// Linux's values.
constexpr Duration acknowledgement_timeout = std::chrono::seconds(2);
constexpr Duration transfer_timeout = std::chrono::seconds(40);
constexpr std::uint32_t window = 64;

/// A payload length counts a class's own header in every segment.
constexpr std::uint32_t payload_size = wire::mad_size - RmppHeader::end;
constexpr std::uint8_t status_no_resources = 1;

std::size_t data_offset_of(const wire::Mad& mad) {
  return wire::rmpp_data_offset(wire::header_of(mad).management_class);
}

wire::Mad segment_of(ByteView message, std::uint32_t number, std::uint32_t count) {
  auto mad = load_prefix<wire::Mad>(message);
  const std::size_t offset = data_offset_of(mad);
  const std::size_t room = wire::mad_size - offset;
  const ByteView rest = message.subspan(offset + (number - 1) * room);
  const std::span data = std::span(mad).subspan(offset);
  std::ranges::fill(data, std::byte{0});
  std::ranges::copy(rest.first(std::min(rest.size(), room)), data.begin());

  const auto padding = static_cast<std::uint32_t>(count * room - (message.size() - offset));
  RmppHeader header{.type = Type::data,
                    .last = number == count,
                    .first = number == 1,
                    .active = true,
                    .segment = number};
  if (header.first || header.last) {
    header.payload_length = (header.first ? count : 1) * payload_size - padding;
  }
  wire::set_rmpp_header(mad, header);
  return mad;
}

bool has_room(const auto& transfers, std::size_t more) {
  for (const auto& [key, transfer] : transfers) more += transfer.message.size();
  return transfers.size() < Rmpp::max_transfers && more <= Rmpp::max_bytes;
}

}  // namespace

Rmpp::Key Rmpp::key_of(const MadAddress& mad_address, const wire::Mad& mad) {
  const wire::MadHeader header = wire::header_of(mad);
  return {mad_address.local.end_port(), header.management_class, header.transaction,
          (raw(header.method) & wire::response_bit) != 0};
}

Result<> Rmpp::send(const MadAddress& mad_address, Bytes message, Instant now) {
  SOFTHCA_TRY(at_most(Quantity::message_size, message.size(), max_message_size));
  if (!has_room(sending_, message.size())) return refuse(reasons::QueueFull{max_transfers});
  const auto head = load_prefix<wire::Mad>(message);
  const std::size_t room = wire::mad_size - data_offset_of(head);
  const std::size_t segments = (message.size() - data_offset_of(head) + room - 1) / room;
  Sending& transfer = sending_[key_of(mad_address, head)] = {
      mad_address, std::move(message), std::max(static_cast<std::uint32_t>(segments), 1U)};
  fill_window(transfer, now);
  return {};
}

void Rmpp::fill_window(Sending& transfer, Instant now) {
  // However wide a window the receiver opens, its acknowledgements set the pace.
  const std::uint32_t end =
      std::min({transfer.window_end, transfer.segments, transfer.acknowledged + 16 * window});
  while (transfer.sent < end) {
    (void)forwarder_.send(transfer.mad_address,
                          segment_of(transfer.message, ++transfer.sent, transfer.segments));
  }
  transfer.deadline = now + acknowledgement_timeout;
}

bool Rmpp::hear(const MadAddress& back, const wire::Mad& mad, Instant now) {
  const RmppHeader header = wire::rmpp_header_of(mad);
  if (!header.active || header.type == Type::data) return false;
  Key key = key_of(back, mad);
  key.response = !key.response;
  const auto found = sending_.find(key);
  if (found == sending_.end()) return false;
  Sending& transfer = found->second;
  if (header.type != Type::acknowledgement || header.segment >= transfer.segments ||
      header.segment > transfer.window_end || header.payload_length < header.segment) {
    sending_.erase(found);
  } else if (header.segment >= transfer.acknowledged) {
    transfer.acknowledged = header.segment;
    transfer.sent = std::max(transfer.sent, header.segment);
    transfer.window_end = std::max(transfer.window_end, header.payload_length);
    fill_window(transfer, now);
  }
  return true;
}

void Rmpp::answer(const MadAddress& back, wire::Mad segment, const RmppHeader& header) {
  wire::MadHeader common = wire::header_of(segment);
  common.method = static_cast<wire::MadMethod>(raw(common.method) ^ wire::response_bit);
  wire::set_header(segment, common);
  wire::set_rmpp_header(segment, header);
  std::ranges::fill(std::span(segment).subspan(data_offset_of(segment)), std::byte{0});
  (void)forwarder_.send(back, segment);
}

std::optional<Bytes> Rmpp::receive(const MadAddress& back, const wire::Mad& mad, Instant now) {
  const RmppHeader header = wire::rmpp_header_of(mad);
  const Key key = key_of(back, mad);
  if (header.type == Type::stop || header.type == Type::abort) receiving_.erase(key);
  if (header.type != Type::data || header.version != 1 || header.first != (header.segment == 1) ||
      (!header.first && !receiving_.contains(key))) {
    return std::nullopt;
  }
  Receiving& transfer =
      receiving_.try_emplace(key, Receiving{.deadline = now + transfer_timeout}).first->second;
  const auto acknowledge = [&] {
    answer(back, mad,
           {.type = Type::acknowledgement,
            .active = true,
            .segment = transfer.received,
            .payload_length = transfer.window_end});
  };
  if (header.segment != transfer.received + 1) {
    // After a gap the sender's timer starts again from what was acknowledged.
    if (header.segment <= transfer.received) acknowledge();
    return std::nullopt;
  }

  const std::size_t offset = data_offset_of(mad);
  std::size_t end = wire::mad_size;
  if (header.last && header.payload_length <= payload_size) {
    end = std::max(offset, RmppHeader::end + header.payload_length);
  }
  transfer.message.insert(transfer.message.end(), mad.begin() + (header.first ? 0 : offset),
                          mad.begin() + end);
  const bool window_full = ++transfer.received == transfer.window_end;
  if (transfer.message.size() > max_message_size || (window_full && !has_room(receiving_, 0))) {
    answer(back, mad, {.type = Type::stop, .active = true, .status = status_no_resources});
    receiving_.erase(key);
    return std::nullopt;
  }
  if (window_full && !header.last) transfer.window_end += window;
  if (window_full || header.last) acknowledge();
  if (!header.last) return std::nullopt;
  return std::move(receiving_.extract(key).mapped().message);
}

Instant Rmpp::step(Instant now) {
  std::erase_if(receiving_, [&](const auto& entry) { return entry.second.deadline <= now; });
  std::erase_if(sending_, [&](const auto& entry) {
    return entry.second.deadline <= now && entry.second.retries_left == 0;
  });
  Instant next = never;
  for (auto& [key, transfer] : sending_) {
    if (transfer.deadline <= now) {
      --transfer.retries_left;
      transfer.sent = transfer.acknowledged;
      fill_window(transfer, now);
    }
    next = std::min(next, transfer.deadline);
  }
  for (const auto& [key, transfer] : receiving_) next = std::min(next, transfer.deadline);
  return next;
}

}  // namespace softhca::subnet
