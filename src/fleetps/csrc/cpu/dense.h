// A server's dense parameters in host memory. This keeps no state: any thread may call.
#pragma once

#include <cstdint>
#include <vector>

#include "dense_push.h"
#include "rules.h"
#include "threads.h"

namespace fleetps {

// Advances and updates each active parameter, and returns those in which a weight overflowed.
// `columns` holds `stride` weights, and then as many floats for each slot of the rule's state.
std::vector<int64_t> apply_push(const Settings& settings, const DensePush& push, float* columns,
                                int64_t stride, const Threads& threads);

}  // namespace fleetps
