#include "memory/piece.hpp"

#include <span>

#include "base/placement.hpp"
#include "memory/copy_offer.hpp"
#include "memory/indirect_keys.hpp"

namespace softhca::memory {
namespace {

/// Empty if the owner is changing the list.
std::optional<PageExtent> find_page_extent(const Piece& piece, std::uint32_t count) {
  const std::byte* list = piece.space->in_shared_file(piece.region->extents.load());
  if (list == nullptr || count > Space::contiguous_bytes / sizeof(PageExtent)) return std::nullopt;
  const std::span extents(reinterpret_cast<const PageExtent*>(list), count);
  const PageExtent found = *std::ranges::partition_point(
      extents.first(count - 1),
      [&](const PageExtent& extent) { return extent.registered.end <= piece.address; });
  std::atomic_thread_fence(std::memory_order_acquire);
  if (piece.region->version.load() != piece.version || found.frozen ||
      !found.registered.overlaps({piece.address, piece.address + 1})) {
    return std::nullopt;
  }
  return found;
}

void follow(Piece& piece, const PageExtent& pages, Way way) {
  Spaces& executor = piece.space->home();
  const KeyEntry& region = *piece.region;
  if (pages.discarded_by != reasons::StaleKey::Cause::none) [[unlikely]] {
    executor.directory().report(
        {piece.address, Lkey{region.key.load()}, raw(region.owner), pages.discarded_by});
  }
  const std::uint64_t skipped = piece.address - pages.registered.begin;
  piece.length = std::min(piece.length, pages.registered.end - piece.address);
  piece.address = pages.address == 0 ? 0 : pages.address + skipped;
  piece.object = pages.object;
  piece.offset = pages.shared ? pages.offset + skipped : piece.address;
  piece.may_fault = pages.in_file;
  if (piece.space->is_own()) {
    // What is set aside lies where a sanitizer's memcpy would not expect memory.
    if (way == Way::own_pointer && !pages.set_aside) piece.pointer = pointer_to(piece.address);
  } else if (pages.file != FileId::none) {
    piece.pointer = executor.in_file(pages.file, piece.offset, piece.length);
  }
  if (piece.pointer == nullptr && piece.address == 0) {
    // The owner never maps the file itself, but the daemon can.
    piece.state =
        pages.file != FileId::none && piece.space->is_own() ? Reached::busy : Reached::fault;
  }
}

/// The null key's bytes. Nobody writes the first, and nobody reads the second.
SOFTHCA_BULKY constinit std::array<std::byte, 32 * std::size_t{1024}> zeroes{}, sink{};

// NOLINTNEXTLINE(misc-no-recursion): a run lies in a region.
[[gnu::noinline]] Piece piece_without_pages(const Extent& extent, std::size_t start) {
  Run run{extent.region, extent.address + start, extent.length - start};
  if (run.key->kind == KeyKind::indirect) run = first_run(*run.key, run.iova);
  const auto length = static_cast<std::uint32_t>(std::min(run.length, extent.length - start));
  if (run.key->kind == KeyKind::region) {
    Extent inner;
    find_extent(*run.key, *extent.space, run.iova, length, inner);
    return piece_of(inner, 0);
  }
  return {.length = std::min<std::size_t>(length, sink.size()),
          .pointer = extent.written ? sink.data() : zeroes.data()};
}

/// Below this, a second system call costs what it saves.
constexpr std::size_t least_halved = 48U << 10;

/// Its owner copies the first half meanwhile, if it is polling.
[[gnu::noinline]] Reached move_in_halves(Space& space, Direction direction, std::uint64_t address,
                                         LocalBytes local, const Permit& permit) {
  CopyOffer offer(space, direction);
  if (!offer) return space.move(direction, address, local, permit);
  const auto move = [&](std::size_t begin, std::size_t end) {
    if (begin == end) return Reached::yes;
    return space.move(direction, address + begin,
                      {local.data + begin, end - begin, 0, local.unpinned}, permit);
  };
  const std::size_t half = local.size / 2;
  const std::size_t head = local.size - local.tail;
  offer.list()[0] = {pointer_to(address), half};
  offer.open(1, {local.data, half}, *permit.counter, permit.value);
  Reached reached = move(half, head);
  if (!offer.finish() && reached == Reached::yes) reached = move(0, half);
  return reached == Reached::yes ? move(head, local.size) : reached;
}

}  // namespace

// NOLINTNEXTLINE(misc-no-recursion)
Piece piece_of(const Extent& extent, std::size_t start) {
  Piece piece{.length = extent.length - start,
              .space = extent.space,
              .address = extent.address + start,
              .region = extent.region};
  if (extent.direct != nullptr) piece.pointer = extent.direct + start;
  if (extent.region == nullptr) return piece;

  const KeyEntry& region = *extent.region;
  if (region.kind >= KeyKind::indirect) [[unlikely]] {
    return piece_without_pages(extent, start);
  }
  const Way way = region.way.load();
  if (way == Way::pointer) {
    piece.length = std::min<std::size_t>(piece.length, Space::contiguous_bytes);
    piece.pointer = piece.space->queue(piece.address);
    return piece;
  }
  piece.exposed = true;
  piece.object = private_object(region.owner);
  piece.offset = piece.address;
  piece.version = region.version.load();
  const std::uint32_t count = region.extent_count.load();
  if (piece.version % 2 == 1) [[unlikely]] {
    piece.state = Reached::busy;
  } else if (count != 0) {
    piece.pointer = nullptr;
    if (const auto pages = find_page_extent(piece, count)) {
      follow(piece, *pages, way);
    } else {
      piece.state = Reached::busy;
    }
  }
  return piece;
}

Reached Piece::move(Direction direction, std::size_t start, LocalBytes local,
                    const Transfer& transfer) const {
  if (address == 0) return Reached::fault;
  local.unpinned = allows(region->access, Access::on_demand);
  CallBuffers unannounced;
  CallBuffers& buffers = transfer.buffers() != nullptr ? *transfer.buffers() : unannounced;
  const Permit permit{buffers, &region->version, version};
  // Programs watch a write land, so its pages keep their order.
  if (local.size >= least_halved && (direction == Direction::read || local.tail == 0)) {
    return move_in_halves(*space, direction, address + start, local, permit);
  }
  return space->move(direction, address + start, local, permit);
}

}  // namespace softhca::memory
