#include "preload/page_ledger.hpp"

#include <pthread.h>
#include <sys/mman.h>

#include "base/result.hpp"
#include "memory/space.hpp"

namespace softhca::preload {
namespace {

using namespace std::chrono_literals;

/// Each takes up to three of the process's 65,530 mappings.
constexpr std::size_t max_remapped_holds = 4096;
/// Copying more than this would make a registration take a second or so.
constexpr std::uint64_t max_touched_bytes = 256ULL << 20;

// A remap was wasted if its region lived less than this many times as long as the remap took.
// After an allowance, waste may take one such part of the program's time.
constexpr int payback_factor = 50;
constexpr Duration waste_allowance = 8ms;
constexpr Duration least_waste = 250us;

AddressRange pages_around(AddressRange bytes) {
  return {page_floor(bytes.begin), page_ceil(bytes.end)};
}
AddressRange pages_inside(AddressRange bytes) {
  return {page_ceil(bytes.begin), page_floor(bytes.end)};
}

AddressRange common(AddressRange a, AddressRange b) {
  return {std::max(a.begin, b.begin), std::min(a.end, b.end)};
}

bool is_ordinary(const Area& area) {
  return area.private_anonymous() && area.protection == (PROT_READ | PROT_WRITE) &&
         !area.main_stack && area.range.end <= memory::shared_file_size;
}

/// The remap itself writes to its stack, which may be a coroutine's, and fork to the thread's data.
bool holds_this_thread(AddressRange range) {
  constexpr std::uint64_t stack_in_use = 32 * std::uint64_t{1024};
  const std::uint64_t frame = address_of(__builtin_frame_address(0));
  const std::uint64_t thread = ::pthread_self();
  return range.overlaps({frame - stack_in_use, frame + stack_in_use}) ||
         range.overlaps({thread, thread + 1});
}

}  // namespace

PageLedger::Runs::iterator PageLedger::split_at(std::uint64_t address) {
  const auto next = runs_.lower_bound(address);
  if (next == runs_.begin() || std::prev(next)->second.end <= address) return next;
  Run& before = std::prev(next)->second;
  const auto after = runs_.emplace_hint(next, address, before);
  before.end = address;
  return after;
}

/// Covers the whole range with runs; `tidy` removes those that say nothing.
template <class Visitor>
void PageLedger::for_each_run(AddressRange range, Visitor visit) {
  split_at(range.end);
  auto run = split_at(range.begin);
  for (std::uint64_t at = range.begin; at < range.end; at = (run++)->second.end) {
    if (run == runs_.end() || run->first != at) {
      run = runs_.emplace_hint(
          run, at, Run{run == runs_.end() ? range.end : std::min(run->first, range.end)});
    }
    visit(AddressRange{at, run->second.end}, run->second);
  }
}

void PageLedger::tidy(AddressRange range) {
  for (auto at = runs_.lower_bound(range.begin); at != runs_.end() && at->first <= range.end;) {
    const Run& run = at->second;
    Run* before = at == runs_.begin() ? nullptr : &std::prev(at)->second;
    const bool continues = before != nullptr && before->end == at->first &&
                           before->holds == run.holds && before->queue_holds == run.queue_holds &&
                           before->state == run.state;
    if (continues) before->end = run.end;
    at = continues || (run.holds == 0 && run.state == State::untouched) ? runs_.erase(at)
                                                                        : std::next(at);
  }
}

Result<std::vector<Area>> PageLedger::usable_areas(AddressRange bytes, bool writable) {
  const AddressRange pages = pages_around(bytes);
  std::vector<Area> areas = map_.areas_in(pages);
  std::uint64_t at = pages.begin;
  for (const Area& area : areas) {
    if (area.range.begin != at) break;
    if ((area.protection & (writable ? PROT_WRITE : PROT_READ | PROT_WRITE)) == 0) {
      return refuse(reasons::BadMemory{at, true});
    }
    // A mapping may reach beyond the end of its file.
    std::byte last{};
    if (area.inode != 0 && !remapper_.is_shared(area) &&
        ::syscall(SYS_pread64, memory_file_, &last, 1L, area.range.end - 1) != 1) {
      return refuse(reasons::BadMemory{area.range.end - 1, false});
    }
    at = area.range.end;
  }
  if (at != pages.end) return refuse(reasons::BadMemory{at, false});
  return areas;
}

Result<> PageLedger::check(AddressRange bytes, bool writable) {
  SOFTHCA_TRY(usable_areas(bytes, writable));
  return {};
}

/// The longest stretch of pages that are shared already, or could be. Peers may be writing to the
/// pages of any other region, and one whose memory was replaced keeps its old pages, as on
/// hardware.
std::vector<PageLedger::Piece> PageLedger::sharable_pieces(const std::vector<Area>& areas,
                                                           AddressRange whole_pages) {
  std::vector<Piece> best;
  std::vector<Piece> stretch;
  const auto size_of = [](const std::vector<Piece>& pieces) {
    return pieces.empty() ? 0 : pieces.back().range.end - pieces.front().range.begin;
  };
  const auto end_stretch = [&] {
    if (size_of(stretch) > size_of(best)) std::swap(best, stretch);
    stretch.clear();
  };
  for (const Area& area : areas) {
    for_each_run(area.range, [&](AddressRange range, const Run& run) {
      const bool shared = run.state == State::shared && remapper_.is_shared(area);
      if (!shared) range = common(range, whole_pages);
      if (!shared &&
          (range.empty() || run.holds != 0 || !is_ordinary(area) || holds_this_thread(range)))
        return;
      if (!stretch.empty() && stretch.back().range.end != range.begin) end_stretch();
      stretch.push_back({range, shared});
    });
  }
  end_stretch();
  return best;
}

bool PageLedger::worth_remapping(const std::vector<Piece>& pieces, Instant now) {
  if (remapped_holds_ >= max_remapped_holds ||
      waste_repaid_at_ > now + payback_factor * waste_allowance || has_pinned_pages()) {
    return false;
  }
  if (pieces.back().range.end - pieces.front().range.begin <= max_touched_bytes) return true;
  std::uint64_t touched = 0;
  for (const Piece& piece : pieces) {
    if (!piece.shared)
      for_each_touched(piece.range, [&](AddressRange run) { touched += run.size(); });
  }
  return touched <= max_touched_bytes;
}

std::uint64_t PageLedger::share(AddressRange range, bool others_may_write) {
  range.end = others_may_write ? remapper_.share_among_threads(range) : remapper_.share(range);
  for_each_run(range, [](AddressRange /*part*/, Run& run) { run.state = State::shared; });
  return range.end;
}

Result<PageHold> PageLedger::hold_payload(AddressRange bytes, bool writable) {
  SOFTHCA_LET(areas, usable_areas(bytes, writable));
  PageHold hold{.pages = pages_around(bytes), .writable = writable};
  std::vector<Piece> pieces;
  if (may_remap_payload_) pieces = sharable_pieces(areas, pages_inside(bytes));
  if (!std::ranges::all_of(pieces, &Piece::shared)) {
    const Instant now = monotonic_now();
    if (worth_remapping(pieces, now)) {
      hold.remapped_at = now;
      ++remapped_holds_;
    } else {
      pieces = sharable_pieces(areas, {});
    }
  }
  for (const auto& [range, shared] : pieces) {
    hold.shared = {pieces.front().range.begin,
                   shared ? range.end : share(range, !single_threaded())};
    if (!shared) Remapper::pin_in_place({range.begin, hold.shared.end});
    if (hold.shared.end != range.end) break;
  }
  if (!hold.shared.empty()) {
    lowest_remapped_ = std::min(lowest_remapped_.load(), hold.shared.begin);
    highest_remapped_ = std::max(highest_remapped_.load(), hold.shared.end);
  }
  if (hold.remapped_at != Instant{}) hold.remap_time = monotonic_now() - hold.remapped_at;
  for_each_run(hold.pages, [](AddressRange /*part*/, Run& run) { ++run.holds; });
  tidy(hold.pages);
  return hold;
}

Result<PageHold> PageLedger::hold_queue(AddressRange bytes) {
  const PageHold hold{.pages = pages_around(bytes), .queue = true, .shared = pages_around(bytes)};
  std::vector<AddressRange> fresh;
  for_each_run(hold.pages, [&](AddressRange range, Run& run) {
    ++run.holds;
    if (run.queue_holds++ == 0) fresh.push_back(range);
  });
  const auto share_all = [&]() -> Result<> {
    for (const AddressRange range : fresh) {
      SOFTHCA_LET(areas, usable_areas(range, true));
      for (const Area& area : areas) {
        if (remapper_.is_shared(area)) continue;
        if (!is_ordinary(area))
          return refuse(reasons::InvalidValue{Quantity::queue_address, bytes.begin});
        if (share(area.range, false) != area.range.end) return refuse(reasons::SystemError{ENOMEM});
      }
    }
    return {};
  };
  if (const auto shared = share_all(); !shared) {
    release(hold);
    return refuse(shared.error());
  }
  tidy(hold.pages);
  return hold;
}

Result<PageHold> PageLedger::allocate_queue(std::uint64_t size) {
  SOFTHCA_LET(mapping, remapper_.allocate(page_ceil(size)));
  const AddressRange pages{address_of(mapping.data()), address_of(mapping.data()) + mapping.size()};
  mapping.release();
  for_each_run(pages, [](AddressRange /*part*/, Run& run) {
    ++run.holds;
    ++run.queue_holds;
    run.state = State::shared;
  });
  tidy(pages);
  return PageHold{.pages = pages, .queue = true, .allocated = true, .shared = pages};
}

PageHold PageLedger::hold_unpinned(AddressRange bytes) {
  constexpr std::uint64_t top = memory::shared_file_size;
  const PageHold hold{.pages =
                          pages_around({std::min(bytes.begin, top), std::min(bytes.end, top)})};
  for_each_run(hold.pages, [](AddressRange /*part*/, Run& run) { ++run.holds; });
  tidy(hold.pages);
  return hold;
}

void PageLedger::release(const PageHold& hold) {
  if (hold.allocated) remapper_.discard(hold.pages);
  const Instant start = monotonic_now();
  std::optional<bool> quiet;
  for_each_run(hold.pages, [&](AddressRange range, Run& run) {
    run.queue_holds -= hold.queue ? 1 : 0;
    if (hold.allocated) run.state = State::untouched;
    if (--run.holds != 0 || run.state != State::shared) return;
    if (!quiet) quiet = hold.queue || single_threaded();
    run.state = *quiet ? State::untouched : State::detached;
    if (*quiet) {
      remapper_.restore(range);
    } else {
      remapper_.detach(range);
    }
  });
  tidy(hold.pages);
  if (hold.remapped_at != Instant{}) note_waste(hold, start);
}

void PageLedger::note_waste(const PageHold& hold, Instant released_at) {
  --remapped_holds_;
  const Instant now = monotonic_now();
  const Duration cost = hold.remap_time + (now - released_at);
  if (released_at - hold.remapped_at >= payback_factor * cost) return;
  waste_repaid_at_ = std::max(waste_repaid_at_, now) + payback_factor * std::max(cost, least_waste);
}

bool PageLedger::has_remapped(AddressRange range) {
  auto at = runs_.upper_bound(range.begin);
  if (at != runs_.begin()) --at;
  for (; at != runs_.end() && at->first < range.end; ++at) {
    const Run& run = at->second;
    if (run.end > range.begin && run.state != State::untouched && run.queue_holds == 0) return true;
  }
  return false;
}

void PageLedger::give_up(AddressRange range) {
  for_each_run(range, [&](AddressRange part, Run& run) {
    if (run.state == State::untouched || run.queue_holds != 0) return;
    remapper_.restore(part);
    run.state = State::untouched;
  });
  tidy(range);
}

}  // namespace softhca::preload
