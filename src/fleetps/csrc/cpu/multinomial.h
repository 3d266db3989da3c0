// The multinomial sampler. It keeps no state: any thread may call.
#pragma once

#include "sampling.h"

namespace fleetps {

// Fills `out`, which is [rows, samples], and returns the first failure. A bad row gets zeros.
// The draws depend on the entries and the seed alone, not on `threads`.
Failure multinomial(const Draws& draws, bool replacement, uint64_t seed, int threads, int64_t* out);

}  // namespace fleetps
