#include "control/text.h"

#include <gmock/gmock.h>

namespace plait {
namespace {

using ::testing::ElementsAre;

TEST(Text, NamesRanksInRuns) {
  EXPECT_EQ(name_ranks({3, 3}), "rank 3");
  EXPECT_EQ(name_ranks({1, 0}), "ranks 0, 1");
  EXPECT_EQ(name_ranks({7, 0, 2, 4, 5, 6}), "ranks 0, 2, 4-7");
  EXPECT_EQ(name_ranks({0, 2, 4, 6, 8, 10, 12, 14, 16, 18}),
            "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 2 more");
}

TEST(Text, AlignsColumnsAndDropsEmptyOnes) {
  EXPECT_THAT(tabulate({{"a", "", "bb", "c"}, {"ddd", "", "e", "f"}, {"g", "a long tail"}}, "> "),
              ElementsAre("> a    bb  c", "> ddd  e   f", "> g    a long tail"));
}

TEST(Text, ShortensInTheMiddle) {
  const Lines lines = split_lines("1\n2\n3\n4\n5\n6\n");
  EXPECT_EQ(join_lines(shortened(lines, 6, 1)), "1\n2\n3\n4\n5\n6");
  EXPECT_THAT(shortened(lines, 4, 1), ElementsAre("1", "  ... 3 more lines", "5", "6"));
}

}  // namespace
}  // namespace plait
