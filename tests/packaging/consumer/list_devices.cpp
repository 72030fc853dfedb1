// Prints its argument, and the devices that rdma-core finds.
#include <infiniband/verbs.h>

#include <cstdio>

int main(int count, char** arguments) {
  ibv_device** devices = ibv_get_device_list(nullptr);
  if (count != 2 || devices == nullptr) return 1;
  std::printf("%s:", arguments[1]);
  for (; *devices != nullptr; ++devices) std::printf(" %s", ibv_get_device_name(*devices));
  std::puts("");
}
