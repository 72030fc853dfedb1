// The fabric's log: its bounds, its collapsing, and its way to a standard error that is full.
#include "diagnose/journal.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>

namespace softhca::daemon::journal_test {
namespace {

constexpr ProcessId reader{1};

class JournalTest : public testing::Test {
 protected:
  void open(bool quiet) {
    std::array<int, 2> ends{};
    ASSERT_EQ(::pipe(ends.data()), 0);
    output = UniqueFd(ends[0]);
    ::fcntl(ends[0], F_SETFL, O_NONBLOCK);
    input = ends[1];
    journal.add_reader(reader, 0, "test");
    journal.set_output(reader, UniqueFd(input), quiet);
  }

  std::string written() {
    std::string text(1 << 17, '\0');
    text.resize(std::max<ssize_t>(::read(output.get(), text.data(), text.size()), 0));
    return text;
  }

  Journal journal;
  UniqueFd output;
  int input = -1;
};

TEST_F(JournalTest, MessagesThatDifferOnlyInNumbersAreOne) {
  open(false);
  journal.tell(reader, Tone::explanation, "QP 0x4a failed with EINVAL\n1 byte, 900 us earlier");
  journal.tell(reader, Tone::explanation, "QP 0x4b failed with EINVAL\n20 bytes, 1.5 s earlier");
  journal.tell(reader, Tone::explanation, "QP 0x4b failed with EBUSY");
  EXPECT_EQ(written(),
            "softhca: QP 0x4a failed with EINVAL\n  1 byte, 900 us earlier\n"
            "softhca: QP 0x4b failed with EBUSY\n");
  ASSERT_EQ(journal.entries().size(), 2);
  EXPECT_EQ(journal.entries().front().count, 2);
}

TEST_F(JournalTest, AQuietProgramGetsOnlyFindingsAndWithTheirTextEscaped) {
  open(true);
  journal.tell(reader, Tone::note, "a note");
  journal.tell(reader, Tone::explanation, "an explanation");
  journal.tell(reader, Tone::finding, "a \x1b[2J finding");
  EXPECT_EQ(written(), "softhca: a \\x1b[2J finding\n");
  EXPECT_EQ(journal.entries().size(), 3);
}

TEST_F(JournalTest, AFullPipeHoldsNobodyUpAndTheProgramGetsTheTextWithItsNextCall) {
  open(false);
  const std::string filling(::fcntl(input, F_GETPIPE_SZ), 'x');
  ASSERT_EQ(::write(input, filling.data(), filling.size()), std::ssize(filling));
  journal.tell(reader, Tone::explanation, "late");
  journal.begin_call(reader);
  EXPECT_EQ(journal.end_call(), "softhca: late\n");
}

TEST_F(JournalTest, TheLogKeepsOnlyItsNewestEntries) {
  for (std::uint32_t count = 0; count < Journal::max_entries + 10; ++count) {
    journal.add_reader(reader, 0, "test");
    journal.tell(reader, Tone::note, std::string(1000, 'x'));
  }
  EXPECT_EQ(journal.entries().size(), Journal::max_entries);
  EXPECT_EQ(journal.entries().front().sequence, 11);
  EXPECT_EQ(journal.entries().front().explanation.headline.size(), Journal::max_line_bytes);
}

}  // namespace
}  // namespace softhca::daemon::journal_test
