#pragma once

// A double of NCCL, whose ranks may be threads or processes of one machine.
//
// It is as strict as the documentation allows: a send waits for its receive, a call is not on the
// stream until its communicator has been polled, and a peer that is gone is waited for until the
// communicator is aborted. A call that breaks a rule fails with ncclInvalidUsage, and
// `ncclGetLastError` names the rule.

namespace plait::doubles {

/// Until this is called, a buffer that is not from cudaMalloc breaks a rule.
void let_nccl_use_host_memory();

}  // namespace plait::doubles
