#pragma once

// All that a C++ program needs. The headers that this one reaches are those that are installed.

#include "api/rank.h"
#include "api/saved_graph.h"
#include "api/values.h"
#include "core/error.h"
#include "graph/runtime/executor.h"
#include "graph/runtime/load.h"
#include "ops/functions.h"
#include "ops/registry.h"
#include "plan/file.h"
#include "worker/autograd/autograd.h"
#include "worker/autograd/backward.h"
#include "worker/comm/collectives.h"
#include "worker/comm/consistency.h"
#include "worker/layout/assemble.h"
#include "worker/layout/redistribute.h"
