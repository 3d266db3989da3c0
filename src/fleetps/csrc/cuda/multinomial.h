// The multinomial sampler on a GPU. Pointers are the device's, and no call waits for it, so all
// may be captured in a graph. No kernel asserts: a bad row gets zeros, and is reported in `Status`.
#pragma once

#include "sampling.h"

namespace fleetps::cuda {

struct Status {
  Failure* failure;
  bool keeps_earlier;  // Otherwise it is overwritten, with zeros if all is well.
};

// How much `scratch` the calls below need. It need not be cleared.
int64_t scratch_bytes(const Draws& draws, bool racing);

// Draws with replacement into `out`, which is [rows, samples].
void multinomial(const Draws& draws, const uint64_t* seed, void* scratch, Status status,
                 int64_t* out, void* stream);

// Without replacement: `start_race` fills `keys`, which is [rows, max(columns, samples)]. The
// caller puts each row's highest keys in `best`, in order, and their columns in `out`.
void start_race(const Draws& draws, const uint64_t* seed, double* keys, void* stream);
void finish_race(const Draws& draws, const double* best, void* scratch, Status status, int64_t* out,
                 void* stream);

}  // namespace fleetps::cuda
