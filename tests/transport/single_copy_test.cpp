#include "transport/shm/single_copy.h"

#include <gmock/gmock.h>

namespace plait {
namespace {

using ::testing::Each;

TEST(SingleCopy, IsReadInPiecesAndNotAfterItsRecall) {
  int ends[2];
  checked(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), "make sockets");
  const Descriptor writers(ends[0]), readers(ends[1]);
  SingleCopyState state{};
  SingleCopyWriter single_copy_writer(state);
  const std::vector<std::byte> offered(1 << 20, std::byte{7});
  EXPECT_FALSE(single_copy_writer.suits(offered)) << "no reader has shown yet that it can borrow";
  SingleCopyReader single_copy_reader(state, readers);
  if (!single_copy_writer.suits(offered)) GTEST_SKIP() << "this system forbids process_vm_readv";

  single_copy_writer.offer(offered);
  std::vector<std::byte> taken(4096);
  EXPECT_EQ(single_copy_reader.read(taken), 4096);
  EXPECT_THAT(taken, Each(std::byte{7}));
  EXPECT_EQ(single_copy_writer.collect(), 4096);
  EXPECT_TRUE(single_copy_writer.is_offering());

  single_copy_writer.withdraw();
  EXPECT_EQ(single_copy_reader.read(taken), 0);
  EXPECT_TRUE(single_copy_reader.stage().empty());
}

}  // namespace
}  // namespace plait
