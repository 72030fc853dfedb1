// Going on without the daemon: every QP fails, and its work is flushed by the program itself.
#pragma once

namespace softhca::preload {

/// Does what is owed if the daemon has died, and says whether it has. From any thread and under
/// any lock. It keeps errno, and takes no system call while the daemon lives.
bool face_daemons_death();

}  // namespace softhca::preload
