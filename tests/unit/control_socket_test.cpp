// Messages over the control socket, and the event loop that answers them.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <filesystem>
#include <fstream>

#include "abi/control/socket.hpp"
#include "daemon/event_loop.hpp"

namespace softhca::control_socket_test {
namespace {

using control::Message;
using control::Request;
using namespace std::chrono_literals;

/// A directory whose path is too long for a socket address.
class ControlSocket : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(::mkdtemp(base_.data()), nullptr);
    directory_ = base_ + "/" + std::string(200, 'd');
    std::filesystem::create_directory(directory_);
    listener_ = control::listen_in(directory_.c_str()).value();
    client_ = control::connect_to(directory_.c_str()).value();
  }
  void TearDown() override { std::filesystem::remove_all(base_); }

  UniqueFd accept() { return UniqueFd(::accept(listener_.get(), nullptr, nullptr)); }

  std::string base_ = testing::TempDir() + "softhca-test-XXXXXX";
  std::string directory_;
  UniqueFd listener_;
  UniqueFd client_;
};

TEST_F(ControlSocket, CarriesTheLargestBodyAndDescriptors) {
  Message sent{.header = {.request = Request::write_file, .holder = 7}};
  for (std::size_t i = 0; i < control::max_body_size; ++i) sent.body.push_back(std::byte(i % 251));
  for (unsigned i = 1; i <= control::max_descriptors; ++i) {
    sent.descriptors.emplace_back(::eventfd(i, 0));
  }
  ASSERT_TRUE(control::send(client_.get(), sent));

  const Message received = control::receive(accept().get()).value();
  EXPECT_EQ(received.header.holder, 7);
  EXPECT_EQ(received.body, sent.body);
  ASSERT_EQ(received.descriptors.size(), control::max_descriptors);
  eventfd_t value = 0;
  ::eventfd_read(received.descriptors.back().get(), &value);
  EXPECT_EQ(value, control::max_descriptors);
  EXPECT_EQ(::fcntl(received.descriptors.front().get(), F_GETFD), FD_CLOEXEC);
}

TEST_F(ControlSocket, RefusesABodyAboveTheLimit) {
  const auto sent = control::send(client_.get(), {.body = Bytes(control::max_body_size + 1)});
  EXPECT_EQ(sent.error().error_number(), EMSGSIZE);
}

TEST_F(ControlSocket, AClosedPeerIsAFailedDeviceAndRaisesNoSignal) {
  accept();
  EXPECT_TRUE(control::send(client_.get(), {}).error().is<reasons::DeviceFailed>());
  EXPECT_TRUE(control::receive(client_.get()).error().is<reasons::DeviceFailed>());
}

/// Busy for the first two times that it is asked; writes down what happens to it.
class RecordingService : public daemon::Service {
 public:
  explicit RecordingService(int client) : client_(client) {}

  std::optional<Message> handle(const daemon::Caller& caller, Message& request) override {
    EXPECT_EQ(caller.pid, ::getpid());
    EXPECT_TRUE(request.descriptors.empty());
    if (++presented < 3) return std::nullopt;
    return Message{.body = request.body};
  }
  void disconnected(daemon::ConnectionId /*connection*/) override { ++disconnections; }
  Instant step(Instant /*now*/) override {
    char unused = 0;
    const bool replied = ::recv(client_, &unused, 1, MSG_PEEK | MSG_DONTWAIT) > 0;
    if (presented == 3 && !replied) stepped_before_reply = true;
    if (replied) after_reply();
    return presented == 3 ? Instant() : never;
  }
  [[nodiscard]] int wake_descriptor() const override { return wake_.get(); }
  void set_host_gids(const std::vector<GidEntry>& /*gids*/) override {}
  void shut_down() override {}

  int presented = 0;
  int disconnections = 0;
  bool stepped_before_reply = false;
  std::function<void()> after_reply;

 private:
  int client_;
  UniqueFd wake_{::eventfd(0, 0)};
};

class EventLoop : public ControlSocket {
 protected:
  daemon::EventLoop::Ending run(RecordingService& service) {
    const std::ofstream lease(directory_ + "/lease");
    loop_.emplace(service, daemon::Poller::create().value(), daemon::IdleWatch(directory_, 8ms));
    EXPECT_TRUE(loop_->start(listener_.get()));
    return loop_->run();
  }

  std::optional<daemon::EventLoop> loop_;
};

TEST_F(EventLoop, PresentsADeferredRequestAgainAndStepsBeforeItReplies) {
  RecordingService service(client_.get());
  service.after_reply = [&] { loop_->stop(); };
  ASSERT_TRUE(control::send(client_.get(),
                            {.header = {.request = Request::write_file}, .body = to_bytes(42)}));
  EXPECT_EQ(run(service), daemon::EventLoop::Ending::ordered);
  EXPECT_EQ(service.presented, 3);
  EXPECT_TRUE(service.stepped_before_reply);
  EXPECT_EQ(control::receive(client_.get())->body, to_bytes(42));
}

TEST_F(EventLoop, EndsAConnectionWithItsProcessThoughTheSocketStaysOpen) {
  // Like a pidfd, an eventfd becomes readable once and stays so.
  const UniqueFd process(::eventfd(0, 0));
  RecordingService service(client_.get());
  service.after_reply = [&] { ::eventfd_write(process.get(), 1); };
  Message request{.header = {.request = Request::attach, .has_pidfd = 1}};
  request.descriptors.push_back(duplicate(process.get()));
  ASSERT_TRUE(control::send(client_.get(), request));
  EXPECT_EQ(run(service), daemon::EventLoop::Ending::idle);
  EXPECT_EQ(service.disconnections, 1);
}

TEST_F(EventLoop, DropsAClientThatSendsWhileItsRequestIsDeferred) {
  RecordingService service(client_.get());
  for (int i = 0; i < 2; ++i) {
    ASSERT_TRUE(control::send(client_.get(), {.header = {.request = Request::write_file}}));
  }
  EXPECT_EQ(run(service), daemon::EventLoop::Ending::idle);
  EXPECT_EQ(service.disconnections, 1);
}

}  // namespace
}  // namespace softhca::control_socket_test
