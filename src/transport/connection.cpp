// Automatic path migration.
#include "transport/connection.hpp"

namespace softhca::transport {

bool Connection::migrate() {
  Migration armed{MigrationState::armed, paths().path};
  const Migration done{MigrationState::migrated, static_cast<std::uint8_t>(armed.path ^ 1)};
  if (!migration.compare_exchange_strong(armed, done)) return false;
  raise(EventType::path_migrated);
  return true;
}

[[gnu::cold, gnu::noinline]] bool Connection::hear(bool peer_migrated,
                                                   bool came_by_alternate_path) {
  Migration now = paths();
  if (now.state == MigrationState::rearm && !peer_migrated) {
    migration.compare_exchange_strong(now, {MigrationState::armed, now.path});
  } else if (now.state == MigrationState::armed && peer_migrated) {
    if (!came_by_alternate_path) {
      raise(EventType::path_migration_failed);
      return false;
    }
    migrate();
  }
  return true;
}

}  // namespace softhca::transport
