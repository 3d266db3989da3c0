// Hashing of ids. It decides where rows live and how they start, so it must never change.
#pragma once

#include <cstdint>

#include "portable.h"

namespace fleetps {

// The SplitMix64 finaliser: a bijection in which every input bit reaches every output bit.
FLEETPS_PORTABLE inline uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

// The inverse of `mix`.
inline uint64_t unmix(uint64_t x) {
  x = (x ^ (x >> 31) ^ (x >> 62)) * 0x319642b2d24d8ec3ULL;
  x = (x ^ (x >> 27) ^ (x >> 54)) * 0x96de1b173f119089ULL;
  return x ^ (x >> 30) ^ (x >> 60);
}

// Maps 32 hash bits evenly onto [0, n), without a division.
inline uint32_t scale_to(uint32_t bits, uint32_t n) { return (uint64_t{bits} * n) >> 32; }

// Routing takes the low bits, and indexes the high ones, so a shard's ids still fill its index.
inline uint32_t shard_of(uint64_t id, uint32_t shards) {
  return scale_to(static_cast<uint32_t>(mix(id)), shards);
}

}  // namespace fleetps
