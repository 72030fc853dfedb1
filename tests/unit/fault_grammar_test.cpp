// What a fault's spec means, and what is said about a bad one.
#include <gmock/gmock.h>

#include "fabric/faults/spec.hpp"

namespace softhca::fabric::fault_grammar_test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

const std::array<DeviceName, 2> devices{{{"mlx4_0", 2}, {"rxe0", 1}}};

FaultSpec parse(std::string_view text) { return parse_fault(text, devices).value(); }

TEST(FaultGrammar, ValuesHaveUnitsAndNamesAreThoseOfTheHeaders) {
  EXPECT_EQ(parse("drop").chance, FaultSpec::certain);
  EXPECT_EQ(parse("drop=0.25%").chance, FaultSpec::certain / 400);
  EXPECT_EQ(parse("delay=1.5ms").time, 1500us);
  EXPECT_EQ(parse("reorder=1%").time, 100us);
  EXPECT_EQ(parse("reorder=1%,by=2s").time, 2s);
  EXPECT_EQ(parse("rate=2.5Gbit/s").bits_per_second, 2'500'000'000);
  EXPECT_EQ(parse("fail=ibv_reg_mr").verb, Verb::reg_mr);
  EXPECT_EQ(parse("fail=rdma_connect").error, ENOMEM);
  EXPECT_EQ(parse("fail=poll_cq,errno=eio").error, EIO);
  EXPECT_EQ(parse("fail=any,errno=22").error, EINVAL);
  EXPECT_EQ(parse("status=IBV_WC_RNR_RETRY_EXC_ERR").status, Status::rnr_retries_exceeded);
  EXPECT_EQ(parse("qp_error,qp=0x48").qp, 0x48);
  EXPECT_EQ(parse("down,port=2,device=mlx4_0").place, (Place{0, 2}));
  EXPECT_EQ(parse("partition,peer=rxe0:1").peer, (Place{1, 1}));
  EXPECT_EQ(parse("drop,peer=network").peer, Place{Place::network});
}

TEST(FaultGrammar, TheNthStrikesOnceUnlessItIsLeftToChanceOrCounted) {
  EXPECT_EQ(parse("drop").count, FaultSpec::unlimited);
  EXPECT_EQ(parse("drop,nth=3").count, 1);
  EXPECT_EQ(parse("drop,nth=3,count=2").count, 2);
  EXPECT_EQ(parse("drop,nth=3,count=all").count, FaultSpec::unlimited);
  EXPECT_EQ(parse("drop=2%,nth=3").count, FaultSpec::unlimited);
}

TEST(FaultGrammar, AMistakeIsRefusedWithItsPositionAndTheChoices) {
  // '^' marks the position, and is taken out.
  const std::vector<std::pair<std::string, std::string>> cases{
      {"^", "the choices are drop, duplicate, reorder"},
      {"^dorp=2%", "did you mean 'drop'? The choices are drop, duplicate"},
      {"drop=^2", "no percentage from 0% to 100%"},
      {"drop=^101%", "no percentage"},
      {"drop=^-1%", "no percentage"},
      {"drop=^nan%", "no percentage"},
      {"delay^", "needs a value, as in delay=1ms"},
      {"delay=^5", "the units are ns, us, ms, s"},
      {"delay=^61s", "from 1ns to 60s"},
      {"rate=^1GB", "the units are bit, kbit, Mbit, Gbit"},
      {"flap=^1us", "at least 1ms"},
      {"down=^1", "takes no value"},
      {"fail=^ibv_reg_mem", "did you mean 'reg_mr'?"},
      {"fail=reg_mr,errno=^ENOPE", "such as ENOMEM"},
      {"status=^SUCCESS", "the choices are LOC_LEN_ERR, "},
      {"drop,^reorder=1%", "give each a spec of its own"},
      {"drop,^devcie=rxe0", "did you mean 'device'? The choices are device, port, peer, qp,"},
      {"drop,^errno=EIO", "'drop' does not take 'errno'; the choices are device"},
      {"drop,^", "unknown key ''"},
      {"drop,nth=1,^nth=2", "given twice"},
      {"drop,nth^", "needs a value"},
      {"drop,nth=^0", "a number from 1 to"},
      {"drop,count=^none", "'all' or a number"},
      {"drop,device=^mlx5_0", "The choices are mlx4_0, rxe0"},
      {"drop,port=^2,device=rxe0", "a port of rxe0 takes a number from 1 to 1"},
      {"drop,peer=mlx4_0:^3", "from 1 to 2"},
      {"drop,opcode=send+^recv", "choices are send, write, read, atomic, flush, read-response"},
      {"status=REM_OP_ERR,opcode=^ack", "choices are send, write, read, atomic, flush, recv"},
      {"down,^opcode=send", "needs 'nth'"},
      {"delay=1ms,^jitter=2ms", "cannot exceed the delay"},
      {"fail=reg_mr,^qp=5", "no call on a QP"},
      {"drop,device=^\x1b[2J", "'\\x1b[2J'"},
      {std::string(255, 'x') + "^x", "at most 255 characters"},
  };
  for (auto [text, message] : cases) {
    SCOPED_TRACE(text);
    const std::size_t position = text.find('^');
    const auto parsed = parse_fault(text.erase(position, 1), devices);
    ASSERT_FALSE(parsed);
    EXPECT_EQ(parsed.error().position, position);
    EXPECT_THAT(parsed.error().message, HasSubstr(message));
  }
}

}  // namespace
}  // namespace softhca::fabric::fault_grammar_test
