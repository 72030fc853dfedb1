// Going on without the daemon: every QP fails, and its work is flushed by the program itself.
#pragma once

namespace softhca::preload {

/// Does what is owed if the daemon has died, and says whether it has. From any thread and under
/// any lock. It keeps errno, and takes no system call while the daemon lives.
bool face_daemons_death();

/// Whether it died so long ago that a poll which still finds nothing should fail, and then sets
/// errno. A program with nothing to flush, or one that ignores flushes, has no other way to learn.
bool polling_is_in_vain();

}  // namespace softhca::preload
