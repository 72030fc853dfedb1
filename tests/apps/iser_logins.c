// Logs in to an iSER target again and again. Each session reads what the last one wrote, and writes
// something else. Arguments: PORTAL TARGET LOGINS.
#include <iscsi/iscsi.h>
#include <iscsi/scsi-lowlevel.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { lun = 1, block_size = 512, size = 65536 };

#define REQUIRE(condition) \
  ((condition) ? (void)0 : (printf("%s: %s\n", #condition, iscsi_get_error(session)), exit(1)))

/// All zero for the first login, as the disk is.
static unsigned char* bytes_for(int login) {
  static unsigned char bytes[size];
  for (int i = 0; i < size; ++i) bytes[i] = (unsigned char)(login * (i % 251));
  return bytes;
}

static void use_session(const char* portal, const char* target, int login) {
  static unsigned char found[size];
  struct iscsi_context* session = iscsi_create_context("iqn.2026-01.example:initiator");
  REQUIRE(iscsi_init_transport(session, ISER_TRANSPORT) == 0);
  iscsi_set_targetname(session, target);
  iscsi_set_session_type(session, ISCSI_SESSION_NORMAL);
  REQUIRE(iscsi_full_connect_sync(session, portal, lun) == 0);

  struct scsi_task* task = iscsi_read10_iov_sync(session, lun, 0, size, block_size, 0, 0, 0, 0, 0,
                                                 &(struct scsi_iovec){found, size}, 1);
  REQUIRE(task != NULL && task->status == SCSI_STATUS_GOOD);
  REQUIRE(memcmp(found, bytes_for(login), size) == 0);
  task = iscsi_write10_sync(session, lun, 0, bytes_for(login + 1), size, block_size, 0, 0, 0, 0, 0);
  REQUIRE(task != NULL && task->status == SCSI_STATUS_GOOD);
  REQUIRE(iscsi_logout_sync(session) == 0);
}

int main(int count, char** arguments) {
  if (count != 4) return 2;
  int login = 0;
  for (; login < atoi(arguments[3]); ++login) {
    // libiscsi 1.19 does not clear a session's memory, and so needs a fresh heap for each.
    if (fork() == 0) {
      use_session(arguments[1], arguments[2], login);
      return 0;
    }
    int status = 0;
    if (wait(&status) < 0 || status != 0) return 1;
  }
  printf("%d sessions were correct\n", login);
}
