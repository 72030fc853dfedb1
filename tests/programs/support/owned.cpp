#include "programs/support/owned.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <sched.h>
#include <unistd.h>

#include <cstring>
#include <stdexcept>

namespace programs {

void give_up(const std::string& why, Caller caller) {
  throw std::runtime_error(std::string(caller.file_name()) + ":" + std::to_string(caller.line()) +
                           ": " + why);
}

void must(int result, Caller caller) {
  if (result != 0) give_up(std::strerror(result < 0 ? errno : result), caller);
}

bool eventually(const std::function<bool()>& condition, std::chrono::milliseconds limit) {
  const auto start = std::chrono::steady_clock::now();
  while (true) {
    // Read first, so that a process that was descheduled still looks once after the deadline.
    const auto waited = std::chrono::steady_clock::now() - start;
    if (condition()) return true;
    if (waited >= limit) return false;
    if (waited < 1ms) {
      ::sched_yield();
    } else {
      ::usleep(200);
    }
  }
}

bool readable(int descriptor, std::chrono::milliseconds limit) {
  pollfd watch{.fd = descriptor, .events = POLLIN};
  return ::poll(&watch, 1, static_cast<int>(limit.count())) == 1;
}

void set_non_blocking(int descriptor) {
  must(::fcntl(descriptor, F_SETFL, ::fcntl(descriptor, F_GETFL) | O_NONBLOCK));
}

void Release::operator()(ibv_context* context) const { EXPECT_EQ(ibv_close_device(context), 0); }
void Release::operator()(ibv_pd* pd) const { EXPECT_EQ(ibv_dealloc_pd(pd), 0); }
void Release::operator()(ibv_mr* region) const { EXPECT_EQ(ibv_dereg_mr(region), 0); }
void Release::operator()(ibv_mw* window) const { EXPECT_EQ(ibv_dealloc_mw(window), 0); }
void Release::operator()(ibv_ah* handle) const { EXPECT_EQ(ibv_destroy_ah(handle), 0); }
void Release::operator()(ibv_comp_channel* channel) const {
  EXPECT_EQ(ibv_destroy_comp_channel(channel), 0);
}
void Release::operator()(ibv_cq* cq) const { EXPECT_EQ(ibv_destroy_cq(cq), 0); }
void Release::operator()(ibv_srq* srq) const { EXPECT_EQ(ibv_destroy_srq(srq), 0); }
void Release::operator()(ibv_qp* qp) const { EXPECT_EQ(ibv_destroy_qp(qp), 0); }
void Release::operator()(ibv_xrcd* domain) const { EXPECT_EQ(ibv_close_xrcd(domain), 0); }
void Release::operator()(ibv_flow* flow) const { EXPECT_EQ(ibv_destroy_flow(flow), 0); }
void Release::operator()(ibv_wq* wq) const { EXPECT_EQ(ibv_destroy_wq(wq), 0); }
void Release::operator()(ibv_rwq_ind_table* table) const {
  EXPECT_EQ(ibv_destroy_rwq_ind_table(table), 0);
}

}  // namespace programs

void PrintTo(ibv_wc_status status, std::ostream* out) { *out << ibv_wc_status_str(status); }
void PrintTo(ibv_event_type type, std::ostream* out) { *out << ibv_event_type_str(type); }
