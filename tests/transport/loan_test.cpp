#include "transport/shm/loan.h"

#include <gmock/gmock.h>

namespace plait {
namespace {

using ::testing::Each;

TEST(Loan, IsReadInPiecesAndNotAfterItsRecall) {
  int ends[2];
  checked(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), "make sockets");
  const Descriptor writers(ends[0]), readers(ends[1]);
  LoanState state{};
  Lender lender(state);
  const std::vector<std::byte> lent(1 << 20, std::byte{7});
  EXPECT_FALSE(lender.suits(lent)) << "no reader has shown yet that it can borrow";
  Borrower borrower(state, readers);
  if (!lender.suits(lent)) GTEST_SKIP() << "this system forbids process_vm_readv";

  lender.lend(lent);
  std::vector<std::byte> taken(4096);
  EXPECT_EQ(borrower.read(taken), 4096);
  EXPECT_THAT(taken, Each(std::byte{7}));
  EXPECT_EQ(lender.collect(), 4096);
  EXPECT_TRUE(lender.is_lending());

  lender.recall();
  EXPECT_EQ(borrower.read(taken), 0);
  EXPECT_TRUE(borrower.stage().empty());
}

}  // namespace
}  // namespace plait
