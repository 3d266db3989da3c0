// Serves async steps and lookups, from a request's frames to its reply's. It has no socket and no
// clock, and one thread at a time may call it.
//
// It answers exactly as `fleetps.server.dispatcher` would. At anything unusual it stops, and leaves
// the message to that: another kind of request, a repeat, a gap, bad input, or a table that is full.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>

#include "dataplane/exchange.h"
#include "dataplane/frames.h"
#include "dataplane/state.h"
#include "threads.h"

namespace fleetps {

class DataPlane {
 public:
  // It returns false if the reply could not go.
  using Send = std::function<bool(Message)>;

  DataPlane(int64_t epoch, const Threads& threads) : epoch_(epoch), threads_(threads) {}

  // Neither may be called once it has stopped.
  void serve(const Message& message, double now, const Send& send);
  void run_due(double now, const Send& send);

  // When `run_due` next has a delayed push to apply.
  std::optional<double> due_at() const;

  // Queues a request that the shard has admitted and delayed already. Returns whether it could.
  bool adopt(const Message& message);

  bool has_stopped() const { return unanswered.has_value(); }

  std::map<int64_t, LentShard> shards;
  Blocks blocks;
  int64_t admitted = 0;
  // The message at which the plane has stopped. If that is a step which has been applied, the
  // dispatcher answers it as a repeat, with weights that do not look ahead.
  std::optional<Message> unanswered;

 private:
  std::shared_ptr<Exchange> read(const Message& message);
  void run_queue(LentSession& session, const Send& send);
  void run(const Exchange& exchange, const Send& send);

  const int64_t epoch_;
  const Threads& threads_;
};

}  // namespace fleetps
