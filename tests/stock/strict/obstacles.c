/* Programs that Linux would stop only for want of a privilege, or for where their file lies. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "rig.h"

static void drop_capabilities(void) {
  struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
  struct __user_cap_data_struct none[2] = {0};
  CHECK(syscall(SYS_capset, &header, none) == 0);
}

CASE(sets_controlled_qkey) {
  drop_capabilities();
  open_end(&a, IBV_QPT_UD);
  struct ibv_qp_attr to = {.qp_state = IBV_QPS_INIT, .qkey = wrong ? 0x80010000 : 1, .port_num = 1};
  for (int i = 0; i < 2; ++i) {
    printf("errno=%d\n",
           ibv_modify_qp(a.qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
  }
}

CASE(makes_raw_qp) {
  drop_capabilities();
  settings.cq_entries *= 2;
  open_end(&a, IBV_QPT_RC);
  struct ibv_qp_init_attr shape = shape_of(&a, wrong ? IBV_QPT_RAW_PACKET : IBV_QPT_UD);
  struct ibv_qp* qp = ibv_create_qp(pd, &shape);
  printf("errno=%d\n", qp ? ibv_destroy_qp(qp) : errno);
}

CASE(registers_file) {
  int file = open("/tmp", O_TMPFILE | O_RDWR, 0600);
  CHECK(file >= 0 && ftruncate(file, SIZE) == 0);
  void* bytes = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, wrong ? MAP_SHARED : MAP_PRIVATE, file, 0);
  struct ibv_mr* mr = ibv_reg_mr(pd, bytes, SIZE, ALL);
  printf("errno=%d\n", mr ? ibv_dereg_mr(mr) : errno);
}

CASE(exceeds_active_mtu) {
  if (port.active_mtu == port.max_mtu) exit(puts("the interface is wide") < 0);
  open_end(&a, IBV_QPT_UC);
  struct ibv_qp_attr to = {.qp_state = IBV_QPS_INIT,
                           .path_mtu = wrong ? port.active_mtu + 1 : port.active_mtu,
                           .ah_attr = path(),
                           .port_num = 1};
  CHECK(!ibv_modify_qp(a.qp, &to,
                       IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
  to.qp_state = IBV_QPS_RTR;
  printf("errno=%d\n", ibv_modify_qp(a.qp, &to,
                                     IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                         IBV_QP_RQ_PSN));
}

int main(int count, char** arguments) {
  static const struct named_case cases[] = {NAMED(sets_controlled_qkey),
                                            NAMED(makes_raw_qp),
                                            NAMED(registers_file),
                                            NAMED(exceeds_active_mtu),
                                            {0}};
  return count == 3 ? run_case(cases, arguments) : 2;
}
