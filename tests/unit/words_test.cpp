// The words of explanations.
#include "diagnose/words.hpp"

#include <gtest/gtest.h>

namespace softhca::daemon::words_test {
namespace {

TEST(Words, AQpsArticleFollowsHowItsTypeIsSpoken) {
  EXPECT_EQ(a_qp_of(QpType::rc), "an RC QP");
  EXPECT_EQ(a_qp_of(QpType::ud), "a UD QP");
  EXPECT_EQ(a_qp_of(QpType::srd), "an SRD QP");
  EXPECT_EQ(a_qp_of(QpType::dc_target), "a DC target QP");
  EXPECT_EQ(a_qp_of(QpType::raw_packet), "a raw packet QP");
}

}  // namespace
}  // namespace softhca::daemon::words_test
