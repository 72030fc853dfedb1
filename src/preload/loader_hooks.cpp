// A library in a namespace of its own has its own libc, which no hook hides.
#include <dlfcn.h>

#include <atomic>

#include "preload/environment.hpp"
#include "preload/explanations.hpp"
#include "preload/next.hpp"

namespace softhca::preload {
namespace {

[[gnu::noinline]] void explain_namespace() {
  static constinit std::atomic<bool> explained{false};
  if (fabric_directory() == nullptr || explained.exchange(true)) return;
  explanations::say(
      "libraries that dlmopen loads into a new namespace will see no adapter\n"
      "  they get a libc of their own, without softhca's hooks; use dlopen");
}

}  // namespace
}  // namespace softhca::preload

/// It ends in a jump, since the loader takes the search path from the caller's address.
SOFTHCA_HOOK void* dlmopen(Lmid_t space, const char* file, int flags) noexcept {
  if (space == LM_ID_NEWLM) softhca::preload::explain_namespace();
  return SOFTHCA_NEXT(dlmopen)(space, file, flags);
}
