#include "adapter/number_pool.hpp"

namespace softhca::adapter {

NumberPool::NumberPool(ObjectKind kind, std::uint32_t first, std::uint32_t end,
                       AllocationGate& gate)
    : kind_(kind), first_(first), end_(end), cursor_(first), gate_(gate) {}

std::optional<std::uint32_t> NumberPool::search(std::uint32_t from, std::uint32_t count,
                                                std::uint32_t alignment) const {
  const auto aligned = [&](std::uint64_t number) {
    return (number + alignment - 1) / alignment * alignment;
  };
  for (std::uint64_t start = aligned(from), at = start; start + count <= end_;) {
    if (at == start + count) return static_cast<std::uint32_t>(start);
    at = used_[at] ? start = aligned(at + 1) : at + 1;
  }
  return std::nullopt;
}

Result<std::uint32_t> NumberPool::reserve(std::uint32_t count, std::uint32_t alignment) {
  if (count == 0 || !std::has_single_bit(alignment)) {
    return refuse(reasons::InvalidValue{Quantity::qp_number, count == 0 ? count : alignment});
  }
  SOFTHCA_TRY(gate_.pass());
  if (count > size() - taken_) return refuse(reasons::Exhausted{kind_, size()});
  used_.resize(end_);
  auto start = search(cursor_, count, alignment);
  if (!start) {
    start = search(first_, count, alignment);
    if (!start) return refuse(reasons::Exhausted{kind_, size()});
    ++laps_;
  }
  std::fill_n(used_.begin() + *start, count, true);
  cursor_ = *start + count;
  taken_ += count;
  return *start;
}

void NumberPool::release(std::uint32_t first, std::uint32_t count) {
  const std::uint64_t end = std::min<std::uint64_t>(std::uint64_t{first} + count, used_.size());
  for (std::uint64_t number = first; number < end; ++number) {
    if (used_[number]) --taken_;
    used_[number] = false;
  }
}

ByteView RecordMemory::bytes_of_chunk(ByteView table, std::uint32_t chunk) const {
  const std::size_t size = records_per_chunk * table.size() / (table_.size() / record_size_);
  return table.subspan(chunk * size, size);
}

Result<> RecordMemory::retain(std::uint32_t index) {
  SOFTHCA_TRY(gate_.pass());
  const std::uint32_t chunk = index / records_per_chunk;
  if (spare_ == chunk) {
    spare_.reset();
  } else if (!users_.contains(chunk)) {
    SOFTHCA_TRY(fabric_.reserve(bytes_of_chunk(table_, chunk)));
  }
  ++users_[chunk];
  return {};
}

void RecordMemory::release(std::uint32_t index) {
  const std::uint32_t chunk = index / records_per_chunk;
  if (--users_[chunk] != 0) return;
  users_.erase(chunk);
  if (spare_) fabric_.give_back(bytes_of_chunk(table_, *spare_));
  if (spare_ && !annex_.empty()) fabric_.give_back(bytes_of_chunk(annex_, *spare_));
  spare_ = chunk;
}

Number::~Number() {
  if (memory_ != nullptr) memory_->release(value_);
  if (pool_ != nullptr) pool_->release(value_);
}

Result<Number> Number::take(NumberPool& pool, RecordMemory* memory) {
  SOFTHCA_LET(value, pool.reserve());
  Number number;
  number.pool_ = &pool;
  number.value_ = value;
  if (memory != nullptr) SOFTHCA_TRY(memory->retain(value));
  number.memory_ = memory;
  return number;
}

Result<Number> Number::adopt(std::uint32_t value, RecordMemory& memory) {
  SOFTHCA_TRY(memory.retain(value));
  Number number;
  number.memory_ = &memory;
  number.value_ = value;
  return number;
}

}  // namespace softhca::adapter
