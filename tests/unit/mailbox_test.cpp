// Requests through a connection's mailbox, to an event loop on another thread.
#include "abi/control/mailbox.hpp"

#include <gtest/gtest.h>
#include <sys/eventfd.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "abi/control/socket.hpp"
#include "daemon/event_loop.hpp"

namespace softhca::mailbox_test {
namespace {

using control::MailboxClient;
using control::MailboxPage;
using control::Message;
using control::Request;
using namespace std::chrono_literals;

/// Echoes a request, after deferring it `holder` times. `former_holder` counts ended connections.
class EchoService : public daemon::Service {
 public:
  std::optional<Message> handle(const daemon::Caller& /*caller*/, Message& request) override {
    if (request.header.holder-- != 0) return std::nullopt;
    Message reply{.header = {.former_holder = endings_}, .body = request.body};
    reply.descriptors = std::move(request.descriptors);
    if (request.header.request == Request::open_file)
      reply.descriptors.emplace_back(::eventfd(7, 0));
    return reply;
  }
  void disconnected(daemon::ConnectionId /*connection*/) override { ++endings_; }
  Instant step(Instant /*now*/) override { return never; }
  [[nodiscard]] int wake_descriptor() const override { return wake_.get(); }
  void set_host_gids(const std::vector<GidEntry>& /*gids*/) override {}
  void shut_down() override {}

 private:
  std::uint32_t endings_ = 0;
  UniqueFd wake_{::eventfd(0, 0)};
};

struct Client {
  explicit Client(const std::string& directory)
      : socket(control::connect_to(directory.c_str()).value()),
        mailbox(MailboxClient::open(socket.get(), [](UniqueFd fd) { return fd; }).value()) {}

  Result<Message> echo(Bytes body, std::uint32_t deferrals = 0) {
    return mailbox.call(
        {.header = {.request = Request::write_file, .holder = deferrals}, .body = std::move(body)});
  }

  UniqueFd socket;
  MailboxClient mailbox;
};

class Mailbox : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(::mkdtemp(directory_.data()), nullptr);
    const std::ofstream lease(directory_ + "/lease");
    listener_ = control::listen_in(directory_.c_str()).value();
    loop_.emplace(service_, daemon::Poller::create().value(), daemon::IdleWatch(directory_, 1h));
    ASSERT_TRUE(loop_->start(listener_.get()));
    ASSERT_TRUE(loop_->add_source(stop_.get(), [&] { loop_->stop(); }));
    daemon_ = std::thread([&] { loop_->run(); });
  }
  void TearDown() override {
    end_daemon();
    std::filesystem::remove_all(directory_);
  }

  void end_daemon() {
    ::eventfd_write(stop_.get(), 1);
    if (daemon_.joinable()) daemon_.join();
    loop_.reset();
  }

  std::string directory_ = testing::TempDir() + "softhca-test-XXXXXX";
  UniqueFd listener_;
  UniqueFd stop_{::eventfd(0, 0)};
  EchoService service_;
  std::optional<daemon::EventLoop> loop_;
  std::thread daemon_;
};

TEST_F(Mailbox, CarriesBodiesOnBothSidesOfItsCapacity) {
  Client client(directory_);
  constexpr std::size_t capacity = sizeof(MailboxPage::body);
  for (const std::size_t size : {0UL, 1UL, capacity, capacity + 1, control::max_body_size, 2UL}) {
    Bytes body;
    for (std::size_t i = 0; i < size; ++i) body.push_back(std::byte((i + size) % 251));
    EXPECT_EQ(client.echo(body).value().body, body) << size;
  }
}

TEST_F(Mailbox, LeavesDescriptorsToTheSocketInEitherDirection) {
  Client client(directory_);
  Message request{.header = {.request = Request::open_file}};
  for (const std::size_t expected : {1, 2}) {
    const Message reply = client.mailbox.call(request).value();
    ASSERT_EQ(reply.descriptors.size(), expected);
    eventfd_t value = 0;
    ::eventfd_read(reply.descriptors.back().get(), &value);
    EXPECT_EQ(value, 7);
    request.descriptors.emplace_back(::eventfd(0, 0));
  }
  EXPECT_EQ(client.echo(to_bytes(1)).value().body, to_bytes(1));
}

TEST_F(Mailbox, WakesAClientThatSleptThroughADeferral) {
  Client client(directory_);
  // The pauses between ten tries add up to more than one sleep.
  EXPECT_EQ(client.echo(to_bytes(5), 10).value().body, to_bytes(5));
  EXPECT_EQ(client.echo(to_bytes(6)).value().body, to_bytes(6));
}

TEST_F(Mailbox, GivesEachOfMoreClientsThanItWatchesItsOwnAnswers) {
  std::vector<std::jthread> threads;
  for (int number = 0; number < 40; ++number) {
    threads.emplace_back([this, number] {
      Client client(directory_);
      for (int round = 0; round < 100; ++round) {
        const Bytes body = to_bytes(1000 * number + round);
        ASSERT_EQ(client.echo(body).value().body, body);
      }
    });
  }
}

TEST_F(Mailbox, ServesARequestOnlyAfterTheEndingsThatCameBeforeIt) {
  Client client(directory_);
  for (std::uint32_t ended = 1; ended <= 100; ++ended) {
    std::optional<Client> other(directory_);
    ASSERT_TRUE(other->echo({}));
    ASSERT_TRUE(client.echo({}));
    other.reset();
    ASSERT_EQ(client.echo({}).value().header.former_holder, ended);
  }
}

TEST_F(Mailbox, ASizeBeyondThePageEndsOnlyThatConnection) {
  const UniqueFd socket = control::connect_to(directory_.c_str()).value();
  const Message opening{.header = {.request = Request::open_mailbox}};
  const Message reply = control::call(socket.get(), opening).value();
  EXPECT_EQ(control::call(socket.get(), opening).value().header.error, EEXIST);

  const Mapping mapping =
      Mapping::of_file(reply.descriptors.at(0).get(), 0, sizeof(MailboxPage)).value();
  auto& page = *reinterpret_cast<MailboxPage*>(mapping.data());
  page.body_size = UINT32_MAX;
  page.turn = MailboxPage::Turn::asked;
  ::eventfd_write(reply.descriptors.at(1).get(), 1);
  EXPECT_TRUE(control::receive(socket.get()).error().is<reasons::DeviceFailed>());
  EXPECT_TRUE(Client(directory_).echo({}));
}

TEST_F(Mailbox, FailsEveryRequestOnceTheDaemonHasGone) {
  Client client(directory_);
  ASSERT_TRUE(client.echo({}));
  EXPECT_FALSE(client.mailbox.daemon_has_gone());
  end_daemon();
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(client.echo({}).error().is<reasons::DeviceFailed>());
  EXPECT_TRUE(client.mailbox.daemon_has_gone());
}

}  // namespace
}  // namespace softhca::mailbox_test
