#include "dataplane/data_plane.h"

#include <algorithm>
#include <new>
#include <vector>

#include "cpu/dense.h"

namespace fleetps {
namespace {

// These are `MAX_OPEN_REQUESTS`, and the rate of `fleetps.server.consistency`.
constexpr size_t kMaxOpenRequests = 256;
constexpr double kStalenessRate = 0.2;

// For each dense table of a pull, its values, if the push has produced them on its way.
using PulledDense = std::vector<std::optional<Frame>>;

float* floats_of(const Frame& frame) { return reinterpret_cast<float*>(frame.data); }

// Copies those of `weights` whose parameters have left their initial values.
Frame pick_moved(const LentDense& table, const float* weights, ReplyWriter& reply) {
  const Frame picked = reply.room_for(table.count_flagged(table.moved));
  float* out = floats_of(picked);
  for (size_t p = 0; p < table.moved.size(); ++p) {
    if (table.moved[p]) out = std::copy(weights + table.bounds[p], weights + table.bounds[p + 1], out);
  }
  return picked;
}

void push_dense(const DenseGradients& push, float lookahead, std::optional<Frame>* pulled,
                ReplyWriter& reply, AppliedStep& applied, const Threads& threads) {
  LentDense& table = *push.table;
  std::string moved = table.moved;
  for (size_t p = 0; p < moved.size(); ++p) moved[p] |= push.flags[p];
  const bool is_whole = moved.find('\0') == std::string::npos;
  std::optional<Frame> ahead;
  if (pulled && is_whole) ahead = reply.room_for(table.size);
  if (pulled && !is_whole && lookahead) ahead = Frame::of_size(sizeof(float) * table.size);
  const DensePush update{static_cast<int64_t>(moved.size()),
                         table.bounds,
                         table.steps,
                         reinterpret_cast<const bool*>(push.flags.data()),
                         push.values,
                         ahead ? floats_of(*ahead) : nullptr,
                         lookahead};
  const auto overflowed = apply_push(push.settings, update, table.columns, table.size, threads);
  table.moved = std::move(moved);
  table.columns_in_use = std::max<int64_t>(table.columns_in_use, 1 + slots_of(push.settings));
  for (const int64_t p : overflowed) applied.problems.push_back({std::string(push.key), p, 0});
  if (ahead) *pulled = is_whole ? *ahead : pick_moved(table, floats_of(*ahead), reply);
}

void push_rows(const RowPush& push, AppliedStep& applied, const Threads& threads) {
  const auto outcomes = push.visit([&](const auto& parts) {
    return push_parts(parts, push.settings, push.ids, push.values, threads);
  });
  for (size_t i = 0; i < outcomes.size(); ++i) {
    const Pushed pushed = outcomes[i].value_or(Pushed{std::nullopt, -1});
    if (pushed.overflowed || pushed.refused) {
      applied.problems.push_back({std::string(push.keys[i]), pushed.overflowed, pushed.refused});
    }
  }
}

// Counts the step, and returns its record and how many updates ahead its weights are to be read.
std::pair<AppliedStep&, float> count_step(const Exchange& step) {
  LentSession& session = *step.session;
  LentPolicy& policy = *step.policy;
  const double staleness = std::max(0., policy.global_step - step.seen);
  policy.global_step += step.weight;
  double& expected = policy.expected_staleness.try_emplace(step.worker, staleness).first->second;
  expected += kStalenessRate * (staleness - expected);
  if (step.has_push()) session.last_change = step.seq;
  session.written = step.seq, session.clock = step.clock, session.staleness = staleness;
  session.skipped = step.skipped;
  if (!step.stats.empty()) session.stats = step.stats;
  if (step.position) session.position = *step.position;
  step.shard->updates += step.has_push();
  if (session.unacknowledged.size() >= kMaxOpenRequests) session.unacknowledged.pop_front();
  session.unacknowledged.push_back({step.seq, step.shard->updates, std::string(step.optimizer),
                                    policy.global_step, staleness, step.is_rounded, {}, nullptr});
  return {session.unacknowledged.back(), step.looks_ahead ? expected : 0};
}

const AppliedStep& apply_step(const Exchange& step, PulledDense& pulled, ReplyWriter& reply,
                              const Threads& threads) {
  const auto [applied, lookahead] = count_step(step);
  try {
    for (const DenseGradients& push : step.dense_pushes) {
      std::optional<Frame>* wanted = nullptr;
      for (size_t i = 0; i < pulled.size(); ++i) {
        if (step.dense_pulls[i].table == push.table) wanted = &pulled[i];
      }
      try {
        push_dense(push, lookahead, wanted, reply, applied, threads);
      } catch (const std::bad_alloc&) {
        applied.problems.push_back({std::string(push.key), std::nullopt, -1});
      }
    }
    for (const RowPush& push : step.row_pushes) push_rows(push, applied, threads);
  } catch (const std::exception&) {
    applied.error = std::current_exception();
  }
  return applied;
}

// Writes a `Response`, whose reply is `Pushed` for a step and `Pulled` for a lookup.
void write_response(const Exchange& asked, const AppliedStep* step, const PulledDense& pulled,
                    ReplyWriter& reply, const Threads& threads) {
  const LentShard& shard = *asked.shard;
  reply.list(8).text("Response").count(asked.shard_number).count(asked.seq);
  reply.list(step ? 10 : 7).text(step ? "Pushed" : "Pulled").map(pulled.size());
  for (size_t i = 0; i < pulled.size(); ++i) {
    const auto& [key, table] = asked.dense_pulls[i];
    reply.text(key).list(2).bytes(table->moved);
    reply.floats(pulled[i] ? *pulled[i] : pick_moved(*table, table->columns, reply));
  }
  reply.list(asked.row_pulls.size());
  for (const RowPull& pull : asked.row_pulls) {
    const Frame rows = reply.room_for(pull.floats);
    pull.visit([&](const auto& parts) {
      read_parts(parts, pull.ids, pull.column, pull.unknown_as_zeros, floats_of(rows), threads);
    });
    reply.floats(rows);
  }
  reply.map(0).map(step ? 1 : 0);  // `changes` and `progress`.
  if (step) reply.text(step->optimizer).list(2).number(step->global_step).count(asked.policy->floor);
  reply.nil().count(shard.updates);  // `training` and `updates`.
  if (step) {
    reply.list(0).nil().number(step->staleness);  // After `overflows` and `full`.
    reply.list(4).count(shard.updates).count(shard.edits).count(shard.loads).text(shard.loaded);
  } else {
    reply.nil();  // A reply to a read has no `counts`.
  }
  reply.list(0).nil().flag(asked.is_rounded);  // After `lost` and `verdict`.
}

}  // namespace

std::shared_ptr<Exchange> DataPlane::read(const Message& message) {
  try {
    return std::make_shared<Exchange>(message, blocks, epoch_, shards);
  } catch (const Declined&) {
  } catch (const std::bad_alloc&) {
  }
  return nullptr;
}

bool DataPlane::adopt(const Message& message) {
  const std::shared_ptr<Exchange> exchange = read(message);
  if (exchange) exchange->session->queue.push_back(exchange);
  return exchange != nullptr;
}

void DataPlane::serve(const Message& message, double now, const Send& send) {
  const std::shared_ptr<Exchange> exchange = read(message);
  const auto is_next = [](const Exchange& sent) {
    const int64_t received = std::max(sent.session->received, sent.acked);
    const bool has_room = sent.session->queue.size() < kMaxOpenRequests;
    return sent.previous <= received && received < sent.seq && has_room;
  };
  if (!exchange || !is_next(*exchange)) return void(unanswered = message);
  LentSession& session = *exchange->session;
  ++admitted;
  session.received = exchange->seq, session.requested_at = now, session.is_unreachable = false;
  session.acked = std::max(session.acked, exchange->acked);
  auto& kept = session.unacknowledged;
  while (!kept.empty() && kept.front().seq <= session.acked) kept.pop_front();
  auto& queue = session.queue;
  queue.push_back(exchange);
  const ReadBypass::Request first = queue.front()->for_bypass(), last = exchange->for_bypass();
  if (!exchange->shard->bypass->delays(exchange->worker, queue.size(), first, last, now)) {
    run_queue(session, send);
  } else if (exchange->may_bypass) {
    queue.pop_back();
    run(*exchange, send);
  }
}

void DataPlane::run_due(double now, const Send& send) {
  for (auto& [_, shard] : shards) {
    while (!has_stopped()) {
      const std::optional<int64_t> worker = shard.bypass->take_due(now);
      if (!worker) break;
      const auto found = shard.sessions.find(*worker);
      if (found != shard.sessions.end()) run_queue(found->second, send);
    }
  }
}

std::optional<double> DataPlane::due_at() const {
  std::optional<double> first;
  for (const auto& [_, shard] : shards) {
    if (const auto due_at = shard.bypass->due_at()) first = std::min(first.value_or(*due_at), *due_at);
  }
  return first;
}

void DataPlane::run_queue(LentSession& session, const Send& send) {
  while (!session.queue.empty() && !has_stopped()) {
    const std::shared_ptr<Exchange> exchange = std::move(session.queue.front());
    session.queue.pop_front();
    run(*exchange, send);
  }
}

void DataPlane::run(const Exchange& exchange, const Send& send) {
  ReplyWriter reply(exchange.reader, exchange.is_rounded);
  PulledDense pulled(exchange.dense_pulls.size());
  const AppliedStep* step =
      exchange.is_step() ? &apply_step(exchange, pulled, reply, threads_) : nullptr;
  if (step && (step->error || !step->problems.empty())) return void(unanswered = exchange.message);
  try {
    write_response(exchange, step, pulled, reply, threads_);
    exchange.session->is_unreachable = !send(reply.finish());
  } catch (const std::exception&) {  // Python reads again, and names the cause.
    unanswered = exchange.message;
  }
}

}  // namespace fleetps
