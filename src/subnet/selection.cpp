#include "subnet/selection.hpp"

#include <numeric>

#include "wire/rates.hpp"

namespace softhca::subnet {
namespace {

using Selector = wire::Selected::Selector;

bool accepts(Selector selector, std::int64_t asked, std::int64_t offered) {
  switch (selector) {
    case Selector::above: return offered > asked;
    case Selector::below: return offered < asked;
    case Selector::exactly: return offered == asked;
    case Selector::best: break;
  }
  return true;
}

bool bit_at(ByteView bytes, std::size_t bit) {
  return (std::to_integer<unsigned>(bytes[bit / 8]) >> (7 - bit % 8) & 1) != 0;
}

}  // namespace

void Selection::set_widths(std::vector<unsigned> widths) {
  widths_ = std::move(widths);
  stride_ = (std::accumulate(widths_.begin(), widths_.end(), std::size_t{0}) + 63) / 64 * 8;
}

bool Selection::matches(ByteView record) const {
  std::size_t start = 0;
  for (std::size_t i = 0; i < widths_.size() && i < 64; start += widths_[i++]) {
    if ((compared_ >> i & 1) == 0) continue;
    for (std::size_t bit = start; bit < start + widths_[i]; ++bit) {
      if (bit_at(record, bit) != bit_at(query_.record, bit)) return false;
    }
  }
  return true;
}

void Selection::add(ByteView record) {
  stride_ = record.size();
  if (++count_ <= max_records) records_.insert(records_.end(), record.begin(), record.end());
}

std::optional<Mtu> choose_mtu(const wire::Selected& asked, Mtu most) {
  for (std::uint8_t code = raw(most); code >= raw(Mtu::bytes_256); --code) {
    if (accepts(asked.selector, asked.value, code)) return Mtu{code};
  }
  return std::nullopt;
}

std::optional<std::uint8_t> choose_rate(const wire::Selected& asked, std::uint8_t most) {
  std::uint8_t best = 0;
  for (std::size_t index = 0; index < wire::rates.size(); ++index) {
    const std::uint32_t rate = wire::rates[index];
    if (rate > wire::rate_of(best) && rate <= wire::rate_of(most) &&
        accepts(asked.selector, wire::rate_of(asked.value), rate)) {
      best = static_cast<std::uint8_t>(index);
    }
  }
  return best != 0 ? std::optional(best) : std::nullopt;
}

std::optional<std::uint8_t> choose_lifetime(const wire::Selected& asked, std::uint8_t usual) {
  constexpr int longest = 63;
  for (const int offered : {int{usual}, asked.value - 1, int{asked.value}, asked.value + 1}) {
    if (offered >= 0 && offered <= longest && accepts(asked.selector, asked.value, offered)) {
      return offered;
    }
  }
  return std::nullopt;
}

}  // namespace softhca::subnet
