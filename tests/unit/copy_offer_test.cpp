// Both ends of an offer, in one process and step by step.
#include "memory/copy_offer.hpp"

#include <gtest/gtest.h>

#include "base/result.hpp"

namespace softhca::memory::copy_offer_test {
namespace {

class AnOffer : public testing::Test, private Directory {
 protected:
  AnOffer() {
    for (Spaces* spaces : {&at_sender, &at_owner}) {
      for (const ProcessId process : {sender, owner}) {
        EXPECT_TRUE(spaces->add(process, {.pid = ::getpid(), .canary = address_of(canary.data())}));
      }
    }
    welcome_offers(own());
  }

  Space& own() { return *at_owner.find(owner); }
  /// Of the ends of `theirs`.
  CopyOffer& open(Direction direction) {
    offer.emplace(*at_sender.find(owner), direction);
    offer->list()[0] = {theirs.data(), 1};
    offer->list()[1] = {&theirs[5], 3};
    offer->open(2, std::as_writable_bytes(std::span(ours)), counter, counter);
    return *offer;
  }

  Mapping shared = Mapping::anonymous(sizeof(Commons)).value();
  Mapping canary = Mapping::anonymous(2).value();
  Commons& commons = *reinterpret_cast<Commons*>(shared.data());
  std::atomic<std::uint32_t>& counter = commons.files_closed;
  ProcessId sender = *commons.processes.add(), owner = *commons.processes.add();
  Spaces at_sender{commons, {&commons.processes, sender, Duration(1)}, *this};
  Spaces at_owner{commons, {&commons.processes, owner, Duration(1)}, *this};
  std::string ours = "ABCD", theirs = "abcdefgh";
  std::optional<CopyOffer> offer;

 private:
  Result<SpaceHandles> find_process(ProcessId /*process*/) override {
    return refuse(reasons::DeviceFailed{});
  }
  Result<FileHandle> find_file(FileId /*file*/) override { return refuse(reasons::DeviceFailed{}); }
  void report(const reasons::StaleKey& /*use*/) override {}
};

TEST_F(AnOffer, ToWriteIsScatteredByItsOwner) {
  open(Direction::write);
  EXPECT_TRUE(look_for_offer(own()));
  EXPECT_TRUE(offer->finish());
  EXPECT_EQ(theirs, "AbcdeBCD");
  EXPECT_FALSE(look_for_offer(own()));
}

TEST_F(AnOffer, ToReadIsGatheredByItsOwner) {
  open(Direction::read);
  EXPECT_TRUE(look_for_offer(own()));
  EXPECT_TRUE(offer->finish());
  EXPECT_EQ(ours, "afgh");
}

TEST_F(AnOffer, ThatIsMissedIsWithdrawnAndNotRepeated) {
  EXPECT_FALSE(open(Direction::write).finish());
  EXPECT_FALSE(look_for_offer(own()));
  EXPECT_EQ(theirs, "abcdefgh");
  offer.reset();
  EXPECT_FALSE(CopyOffer(*at_sender.find(owner), Direction::write));
}

TEST_F(AnOffer, TouchesNothingOnceTheOwnersPagesHaveChanged) {
  open(Direction::write);
  ++counter;
  EXPECT_TRUE(look_for_offer(own()));
  EXPECT_FALSE(offer->finish());
  EXPECT_EQ(theirs, "abcdefgh");
}

TEST_F(AnOffer, TouchesNothingIfItsOwnerHasStoppedBeforeItsCall) {
  open(Direction::write);
  own().offers().state = OfferBox::State::taken;
  EXPECT_FALSE(offer->finish());
  offer.reset();
  EXPECT_FALSE(CopyOffer(*at_sender.find(owner), Direction::write));

  own().offers().state = OfferBox::State::open;
  EXPECT_TRUE(look_for_offer(own()));
  EXPECT_EQ(theirs, "abcdefgh");
  EXPECT_TRUE(CopyOffer(*at_sender.find(owner), Direction::write));
}

TEST_F(AnOffer, OfAProcessThatHasDiedIsOverBeforeItsBufferIsGivenBack) {
  open(Direction::write);
  commons.processes.mark_dead(sender);
  own().offers().state = OfferBox::State::taken;
  EXPECT_FALSE(settle_offer(own()));
  own().offers().state = OfferBox::State::open;
  EXPECT_TRUE(settle_offer(own()));
  EXPECT_FALSE(look_for_offer(own()));
}

}  // namespace
}  // namespace softhca::memory::copy_offer_test
