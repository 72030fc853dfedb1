#include "preload/next.hpp"

#include <dlfcn.h>
#include <link.h>

#include <cerrno>

#include "preload/symbol_table.hpp"

namespace softhca::preload {
namespace {

/// What lies between this library and the loader came with the program and never goes, so the walk
/// needs no lock. Null if it cannot tell.
void* find_among_first_objects(const char* name) {
  const link_map* object = _r_debug.r_map;
  while (object != nullptr && object->l_ld != _DYNAMIC) object = object->l_next;
  while (object != nullptr && (object = object->l_next) != nullptr &&
         object->l_addr != _r_debug.r_ldbase) {
    const SymbolTable table(*object);
    if (!table.searchable()) break;
    const auto* symbol = table.find(name);
    if (symbol == nullptr) continue;
    if (ELF64_ST_TYPE(symbol->st_info) != STT_FUNC) break;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<void*>(object->l_addr + symbol->st_value);
  }
  return nullptr;
}

}  // namespace

[[gnu::flatten, gnu::noinline]] SOFTHCA_EVERYDAY void* find_next_definition(const char* name) {
  if (void* found = find_among_first_objects(name)) return found;
  const int saved = errno;
  void* found = ::dlsym(RTLD_NEXT, name);
  if (found == nullptr) ::dlerror();  // The program must not find our error there.
  errno = saved;
  return found;
}

SOFTHCA_EVERYDAY void* find_next_definition(const char* name, std::atomic<void*>& cache) {
  void* found = find_next_definition(name);
  cache.store(found, std::memory_order_relaxed);
  return found;
}

}  // namespace softhca::preload
