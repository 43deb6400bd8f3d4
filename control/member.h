#pragma once

#include <memory>

#include "control/job.h"
#include "control/journal.h"

namespace plait {

/// One rank's membership of a job. Making one opens nothing; it joins on first need.
class Member {
 public:
  Member(JobConfig config, BlockingHook blocked = {});
  /// Leaves the job if that has not been done.
  ~Member();

  const JobConfig& config() const;

  /// Called for each output of each global op, so it makes no system call once the rank has joined.
  /// It throws in a forked child, which has local ops only.
  void record(const OpRecord& record);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace plait
