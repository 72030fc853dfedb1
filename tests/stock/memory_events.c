// UCX rewrites the memory functions that it finds with dlsym. With registered memory in play, both
// UCX and the preload library must go on hearing of every call.
#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <malloc.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucm/api/ucm.h>

enum { size = 1 << 20 };

static volatile int heard;

static void hear(ucm_event_type_t type, ucm_event_t* event, void* argument) { heard |= type; }

static void report(const char* what, ucm_event_type_t type, bool correct) {
  printf("%s: %s, %s\n", what, (heard & type) != 0 ? "heard" : "missed",
         correct ? "correct" : "wrong");
}

static char* filled_and_registered(struct ibv_pd* domain, char* bytes) {
  memset(bytes, 'x', size);
  if (ibv_reg_mr(domain, bytes, size, IBV_ACCESS_LOCAL_WRITE) == NULL) abort();
  heard = 0;
  return bytes;
}

static char* new_mapping(void) {
  return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

int main(void) {
  struct ibv_pd* domain = ibv_alloc_pd(ibv_open_device(ibv_get_device_list(NULL)[0]));
  if (ucm_set_event_handler(UCM_EVENT_MADVISE | UCM_EVENT_MREMAP, 0, hear, NULL) != UCS_OK) abort();

  char* bytes = filled_and_registered(domain, new_mapping());
  madvise(bytes, size, MADV_DONTNEED);
  report("madvise", UCM_EVENT_MADVISE, bytes[0] == 0 && bytes[size - 1] == 0);

  bytes = mremap(filled_and_registered(domain, new_mapping()), size, 2 * size, MREMAP_MAYMOVE);
  report("mremap", UCM_EVENT_MREMAP, bytes != MAP_FAILED && bytes[0] == 'x' && bytes[size] == 0);

  // Here libc calls its own functions, which no preloaded library hears.
  mallopt(M_MMAP_THRESHOLD, size);
  bytes = realloc(filled_and_registered(domain, malloc(size)), 2 * size);
  report("realloc", UCM_EVENT_MREMAP, bytes[0] == 'x' && bytes[size - 1] == 'x');
  return 0;
}
