#include "preload/next.hpp"

#include <dlfcn.h>

#include <cerrno>

namespace softhca::preload {

void* find_next_definition(const char* name) {
  const int saved = errno;
  void* found = ::dlsym(RTLD_NEXT, name);
  if (found == nullptr) ::dlerror();  // The program must not find our error there.
  errno = saved;
  return found;
}

}  // namespace softhca::preload
