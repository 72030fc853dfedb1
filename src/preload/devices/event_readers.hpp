// Lets the thread that reads an rdma_cm channel take an id's events before the id is destroyed.
//
// A thread that has seen the channel readable goes on to a blocking read. If the event is purged in
// between, it blocks for ever. On hardware a tear-down takes milliseconds, so the reader always
// wins, and programs rely on it: rping of rdma-core 65 would hang in pthread_join.
#pragma once

#include "abi/control/protocol.hpp"

namespace softhca::preload {

/// The calling thread asks for the channel's next event.
void note_event_reader(control::FileId channel);
bool is_read_by_another_thread(control::FileId channel);

/// Returns once the reader has gone to sleep. One that has not read meanwhile, computes for long
/// or has ended is forgotten until it reads again, so that it holds up one command and not each.
void wait_for_event_reader(control::FileId channel);
/// Before `fd` is closed. A reader that has just acknowledged the last event is on its way back to
/// the channel, and would get EBADF: rping then exits with an error.
void let_event_reader_return(int fd);

}  // namespace softhca::preload
