// Runs a command under a seccomp filter that refuses what strict containers refuse, or with
// -DNAMESPACES only what Docker refuses by default: making and entering namespaces.
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REFUSE(call)                               \
  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1), \
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)

int main(int count, char** command) {
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
#ifdef NAMESPACES
      REFUSE(SYS_unshare), REFUSE(SYS_setns),
#else
      REFUSE(SYS_process_vm_writev),
      REFUSE(SYS_process_vm_readv),
      REFUSE(SYS_pidfd_open),
      REFUSE(SYS_ptrace),
      REFUSE(SYS_close_range),
#endif
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
  const struct sock_fprog filter = {sizeof rules / sizeof rules[0], rules};
  if (count > 1 && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0) {
    execvp(command[1], command + 1);
  }
  perror("refusing");
  return 1;
}
