// The update rules, each written once, for one weight. Dense and sparse kernels inline them, on
// the CPU and the GPU. All optimizer state starts at zero, so that fresh memory is fresh state.
#pragma once

#include <cmath>
#include <cstdint>
#include <set>
#include <typeindex>
#include <vector>

#include "portable.h"

namespace fleetps {

// These lists make the types below and their Python bindings.
// `add` applies a change that an optimizer on the worker has already computed.
#define FOR_EACH_RULE(X) X(add) X(sgd) X(adagrad) X(rmsprop) X(adam) X(rowwise_adagrad) X(ftrl)
// The hyper-parameters go by torch's names. A number comes with a typical value, for checks.
#define FOR_EACH_NUMBER(X)                                                                       \
  X(lr, 0.1) X(weight_decay, 0.01) X(eps, 1e-3) X(momentum, 0.9) X(dampening, 0.3) X(alpha, 0.9) \
  X(beta1, 0.9) X(beta2, 0.99) X(lr_decay, 0.1) X(initial_accumulator_value, 0.1) X(l1, 0.05)    \
  X(l2, 0.1) X(beta, 1)
// `is_dense` says that a sparse table's gradient has every row, so that it steps as a dense one.
#define FOR_EACH_FLAG(X) \
  X(maximize) X(nesterov) X(centered) X(amsgrad) X(decoupled_weight_decay) X(is_dense)

enum class Rule {
#define X(name) name,
  FOR_EACH_RULE(X)
#undef X
};

// One parameter group's hyper-parameters at one step.
struct Settings {
  Rule rule;
#define X(name, typical) double name;
  FOR_EACH_NUMBER(X)
#undef X
#define X(name) bool name;
  FOR_EACH_FLAG(X)
#undef X
};

constexpr int kMaxSlots = 3;

// The optimizer state of one weight. A rule uses its first `kSlots` fields.
struct State {
  float a, b, c;
};

namespace rules {

// The gradient after `maximize` and L2 weight decay.
struct Direction {
  float sign, decay;
  Direction(const Settings& s)
      : sign(s.maximize ? -1 : 1), decay(s.decoupled_weight_decay ? 0 : s.weight_decay) {}
  FLEETPS_PORTABLE float operator()(float w, float g) const { return sign * g + decay * w; }
};

struct Add {
  static constexpr int kSlots = 0;
  FLEETPS_PORTABLE void operator()(float& w, float change, State&, bool) const { w += change; }
};

template <bool kMomentum>
struct Sgd {
  static constexpr int kSlots = kMomentum;
  Direction direction;
  float lr, momentum, undamped, of_gradient, of_buffer;

  Sgd(const Settings& s)
      : direction(s), lr(s.lr), momentum(s.momentum), undamped(1 - s.dampening),
        of_gradient(s.nesterov), of_buffer(s.nesterov ? s.momentum : 1) {}

  FLEETPS_PORTABLE void operator()(float& w, float g, State& state, bool first) const {
    g = direction(w, g);
    if constexpr (kMomentum) {
      state.a = momentum * state.a + (first ? 1 : undamped) * g;
      g = of_gradient * g + of_buffer * state.a;
    }
    w -= lr * g;
  }
};

struct Adagrad {
  static constexpr int kSlots = 1;
  Direction direction;
  float lr, eps, initial;

  Adagrad(const Settings& s, int64_t step)
      : direction(s), lr(s.lr / (1 + (step - 1) * s.lr_decay)), eps(s.eps),
        initial(s.initial_accumulator_value) {}

  FLEETPS_PORTABLE void operator()(float& w, float g, State& state, bool) const {
    g = direction(w, g);
    state.a += g * g;
    w -= lr * g / (std::sqrt(state.a + initial) + eps);
  }
};

template <bool kCentered, bool kMomentum>
struct RmsProp {
  static constexpr int kSlots = 1 + kCentered + kMomentum;
  Direction direction;
  float lr, alpha, rate, eps, momentum;

  RmsProp(const Settings& s)
      : direction(s), lr(s.lr), alpha(s.alpha), rate(1 - s.alpha), eps(s.eps),
        momentum(s.momentum) {}

  FLEETPS_PORTABLE void operator()(float& w, float g, State& state, bool) const {
    g = direction(w, g);
    float variance = state.a = alpha * state.a + rate * g * g;
    if constexpr (kCentered) {
      state.b += rate * (g - state.b);
      variance -= state.b * state.b;
    }
    float change = g / (std::sqrt(variance) + eps);
    if constexpr (kMomentum) {
      // Last, because a scheduler may turn momentum on in the middle of a run.
      float& buffer = kCentered ? state.c : state.b;
      change = buffer = momentum * buffer + change;
    }
    w -= lr * change;
  }
};

template <bool kAmsgrad>
struct Adam {
  static constexpr int kSlots = 2 + kAmsgrad;
  Direction direction;
  float rate1, beta2, rate2, shrink, step_size, eps;

  // Adam adds eps after the bias correction and SparseAdam before it: their only difference.
  Adam(const Settings& s, int64_t step, bool sparse)
      : direction(s), rate1(1 - s.beta1), beta2(s.beta2), rate2(1 - s.beta2),
        shrink(s.decoupled_weight_decay ? 1 - s.lr * s.weight_decay : 1) {
    const double correction = std::sqrt(1 - std::pow(s.beta2, step));
    step_size = s.lr * correction / (1 - std::pow(s.beta1, step));
    eps = sparse && !s.is_dense ? s.eps : s.eps * correction;
  }

  FLEETPS_PORTABLE void operator()(float& w, float g, State& state, bool) const {
    g = direction(w, g);
    state.a += rate1 * (g - state.a);
    float square = state.b = beta2 * state.b + rate2 * g * g;
    if constexpr (kAmsgrad) square = state.c = state.c > square ? state.c : square;
    w = shrink * w - step_size * state.a / (std::sqrt(square) + eps);
  }
};

// Adagrad with one accumulator for a whole row, which grows by the mean of its squared gradients.
// Only rows have it: a dense parameter takes Adagrad itself.
struct RowwiseAdagrad {
  Adagrad each;

  RowwiseAdagrad(const Settings& s, int64_t step) : each(s, step) {}

  FLEETPS_PORTABLE float square(float w, float g) const {
    return each.direction(w, g) * each.direction(w, g);
  }
  FLEETPS_PORTABLE float rate(float sum) const {
    return each.lr / (std::sqrt(sum + each.initial) + each.eps);
  }
  FLEETPS_PORTABLE float moved(float w, float g, float rate) const {
    return w - rate * each.direction(w, g);
  }
};

// FTRL-Proximal (McMahan et al., 2013). The state is the sum of squared gradients, and the paper's
// `z` times the rate: otherwise a scheduler would scale the weights themselves.
struct Ftrl {
  static constexpr int kSlots = 2;
  float sign, lr, l1, l2, beta, initial;

  Ftrl(const Settings& s)
      : sign(s.maximize ? -1 : 1), lr(s.lr), l1(s.l1), l2(s.l2), beta(s.beta),
        initial(s.initial_accumulator_value) {}

  FLEETPS_PORTABLE void operator()(float& w, float g, State& state, bool) const {
    const float before = std::sqrt(state.a + initial);
    state.a += g * g;
    const float after = std::sqrt(state.a + initial);
    state.b += lr * sign * g - (after - before) * w;
    const float excess = std::abs(state.b) - lr * l1;
    w = excess > 0 ? -std::copysign(excess, state.b) / (beta + after + lr * l2) : 0;
  }
};

}  // namespace rules

// Calls `f` with the rule that `s` describes, at `step` (from 1), and returns its result.
template <class F>
auto with_rule(const Settings& s, int64_t step, bool sparse, F f) {
  using namespace rules;
  const bool momentum = s.momentum != 0;
  switch (s.rule) {
    case Rule::sgd:
      return momentum ? f(Sgd<true>(s)) : f(Sgd<false>(s));
    case Rule::adagrad:
    case Rule::rowwise_adagrad:
      return f(Adagrad(s, step));
    case Rule::rmsprop:
      if (s.centered) return momentum ? f(RmsProp<true, true>(s)) : f(RmsProp<true, false>(s));
      return momentum ? f(RmsProp<false, true>(s)) : f(RmsProp<false, false>(s));
    case Rule::adam:
      return s.amsgrad ? f(Adam<true>(s, step, sparse)) : f(Adam<false>(s, step, sparse));
    case Rule::ftrl:
      return f(Ftrl(s));
    case Rule::add:
      break;
  }
  return f(Add());
}

// The same for the rows of a sparse table.
template <class F>
auto with_row_rule(const Settings& s, int64_t step, F f) {
  if (s.rule == Rule::rowwise_adagrad) return f(rules::RowwiseAdagrad(s, step));
  return with_rule(s, step, true, f);
}

// How many floats of state a row keeps, after its weights.
template <class R>
int64_t state_floats(const R&, int64_t dim) {
  return R::kSlots * dim;
}
inline int64_t state_floats(const rules::RowwiseAdagrad&, int64_t) { return 1; }
inline int64_t state_floats(const Settings& s, int64_t dim) {
  return with_row_rule(s, 1, [=](auto rule) { return state_floats(rule, dim); });
}

// How many floats of state the rule keeps for each dense weight.
inline int slots_of(const Settings& s) {
  return with_rule(s, 1, false, [](auto rule) { return decltype(rule)::kSlots; });
}

// Typical settings for each kernel that `with_row_rule` can choose, so that a loader or a check
// misses none. A kernel may depend on the flags, and on whether there is momentum.
inline std::vector<Settings> settings_of_every_kernel() {
#define X(name) Rule::name,
  const Rule every_rule[] = {FOR_EACH_RULE(X)};
#undef X
#define X(name) &Settings::name,
  const std::vector<bool Settings::*> flags = {FOR_EACH_FLAG(X)};
#undef X
  std::vector<Settings> found;
  std::set<std::type_index> kernels;
  for (const Rule rule : every_rule) {
    for (unsigned choice = 0; choice < 2u << flags.size(); ++choice) {
      Settings s{};
      s.rule = rule;
#define X(name, typical) s.name = typical;
      FOR_EACH_NUMBER(X)
#undef X
      s.momentum *= choice & 1;
      for (size_t i = 0; i < flags.size(); ++i) s.*flags[i] = choice & 2u << i;
      const auto type_of = [](auto kernel) { return std::type_index(typeid(kernel)); };
      if (kernels.insert(with_row_rule(s, 1, type_of)).second) found.push_back(s);
    }
  }
  return found;
}

}  // namespace fleetps
