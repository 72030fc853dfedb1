// Virtual functions coming and going. Each has its place and its share of the numbers for good.
#include <algorithm>

#include "adapter/adapter.hpp"
#include "adapter/context.hpp"

namespace softhca::adapter {

std::uint32_t Adapter::virtual_functions_present() const {
  return static_cast<std::uint32_t>(std::ranges::count_if(virtual_functions, &Adapter::present));
}

Result<> Adapter::check_virtual_functions(std::uint32_t count) const {
  const auto total = static_cast<std::uint32_t>(virtual_functions.size());
  if (count > total) return refuse(reasons::TooManyFunctions{count, total});
  const std::uint32_t now = virtual_functions_present();
  if (count == 0 || count == now) return {};
  if (now != 0) return refuse(reasons::FunctionsEnabled{now});
  return check_alive();
}

Result<> Adapter::set_virtual_functions(std::uint32_t count) {
  SOFTHCA_TRY(check_virtual_functions(count));
  for (Adapter* function : virtual_functions) {
    const bool wanted = function->state_.function() <= count;
    if (wanted && !function->present_) function->restore();
    if (!wanted && function->present_) function->remove();
  }
  return {};
}

void Adapter::remove() {
  fail();
  present_ = false;
  for (Context* context : contexts) context->disassociate();
  xrc_domains.clear();
  for (Port& port : ports_) port.remove();
}

void Adapter::restore() {
  // Nobody hears of how the ports come up.
  for (Port& port : ports_) port.restore();
  cq_overruns = 0;
  failed_ = false;
  present_ = true;
}

void Adapter::restore_as(std::string name) {
  name_ = std::move(name);
  restore();
}

Result<bool> Adapter::reclaim() {
  bool found = false, busy = false;
  for (Context* context : contexts) {
    if (!context->disassociated() || context->empty()) continue;
    found = true;
    if (!context->reclaim()) busy = true;
  }
  if (busy) return refuse(reasons::Busy{});
  return found;
}

}  // namespace softhca::adapter
