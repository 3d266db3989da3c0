// Decides which pushes wait a moment for their worker's lookups. `fleetps.server.bypass` says why.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

namespace fleetps {

class ReadBypass {
 public:
  struct Request {
    int64_t lookups;             // How many a step expects to follow it.
    bool may_bypass;             // Whether it is a lookup that may run before a push.
    std::string_view optimizer;  // Empty unless it is a step.
  };

  ReadBypass(bool is_on, double patience_s) : is_on_(is_on), patience_s_(patience_s) {}

  std::optional<double> due_at() const {
    std::optional<double> first;
    for (const auto& [_, delay] : delays_) first = std::min(first.value_or(delay.until), delay.until);
    return first;
  }

  // Returns a worker whose pushes are delayed no longer.
  std::optional<int64_t> take_due(double now) {
    for (auto each = delays_.begin(); each != delays_.end(); ++each) {
      if (each->second.until <= now) return delays_.extract(each).key();
    }
    return std::nullopt;
  }

  bool is_delaying(int64_t worker) const { return delays_.count(worker); }

  // Whether the worker's queue of that many requests waits, now that `last` has been added to it.
  bool delays(int64_t worker, int64_t queued, Request first, Request last, double now) {
    const auto held = delays_.extract(worker);
    Delay delay = held ? held.mapped() : Delay{now + patience_s_, 0};
    if (!held) {
      if (!(is_on_ && queued == 1 && last.lookups)) return false;
      const int64_t in_vain = ++in_vain_[worker];
      if (in_vain > kMaxInVain && in_vain % kRetryEvery) return false;
    } else if (queued > 1 && last.may_bypass) {
      in_vain_[worker] = 0;
      delay.until = ++delay.lookups < first.lookups ? now + patience_s_ : now;
    } else if (delay.lookups || !last.lookups || last.optimizer == first.optimizer) {
      return false;  // Only the push of another optimizer may be delayed along with the first.
    }
    delays_[worker] = delay;
    return true;
  }

 private:
  // After three delays in vain in a row, as with a slow loader, only one push in 32 is delayed.
  static constexpr int64_t kMaxInVain = 3, kRetryEvery = 32;

  struct Delay {
    double until;
    int64_t lookups;  // How many have gone ahead so far.
  };

  const bool is_on_;
  const double patience_s_;
  std::map<int64_t, Delay> delays_;     // By worker.
  std::map<int64_t, int64_t> in_vain_;  // Each one's pushes since a lookup went ahead.
};

}  // namespace fleetps
