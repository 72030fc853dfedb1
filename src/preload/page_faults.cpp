#include "preload/page_faults.hpp"

#include <sys/mman.h>

#include <atomic>

#include "base/system.hpp"

namespace softhca::preload {
namespace {

constinit std::atomic<bool> has_userfaultfd{false};

}  // namespace

void note_userfaultfd() { has_userfaultfd = true; }

void fault_region_in(const uverbs::Request& request) {
  if (!has_userfaultfd.load(std::memory_order_relaxed)) return;
  const auto fault_in = [](const adapter::Translation& bytes, Access access) {
    if (allows(access, Access::on_demand) || !adapter::Region::check(bytes)) return;
    const int saved = errno;
    const std::uint64_t first = page_floor(bytes.address);
    // The command says what is wrong with a range.
    ::syscall(SYS_madvise, first, bytes.address + bytes.length - first,
              adapter::Region::writes(access) ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
    errno = saved;
  };
  if (const auto* region = std::get_if<uverbs::RegisterRegion>(&request)) {
    fault_in(region->translation, region->access);
  } else if (const auto* change = std::get_if<uverbs::ChangeRegion>(&request);
             change != nullptr && change->translation) {
    fault_in(*change->translation, change->access.value_or(Access{}));
  }
}

}  // namespace softhca::preload
