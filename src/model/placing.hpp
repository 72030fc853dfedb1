// For the driver of a device that allocates its queues: pages, and a layout that lies in them.
#pragma once

#include "adapter/driver.hpp"
#include "base/result.hpp"

namespace softhca::model {

template <class Layout>
struct Placed {
  adapter::Pages pages;
  Layout layout;
};

inline std::uint64_t end_of(const adapter::QpLayout& layout) {
  return layout.receive.entry_range().end;
}
std::uint64_t end_of(const auto& layout) { return layout.ring.entry_range().end; }

/// `command` is what the provider would add. Laid out from address 0, the queues end at their size.
template <class Layout, class LayOut>
Result<Placed<Layout>> place(adapter::PageSource& source, LayOut lay_out, ByteView command = {}) {
  SOFTHCA_LET(from_zero, lay_out(adapter::allocated_at(0, command)));
  SOFTHCA_LET(pages, source.allocate(end_of(from_zero)));
  SOFTHCA_LET(layout, lay_out(adapter::allocated_at(address_of(pages.get()), command)));
  return Placed<Layout>{pages, layout};
}

}  // namespace softhca::model
