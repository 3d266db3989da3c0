// The update rules, each written once, for one weight. Dense and sparse kernels both inline them.
// All optimizer state starts at zero, so that fresh memory is fresh state.
#pragma once

#include <cmath>
#include <cstdint>

namespace fleetps {

// `add` applies a change that an optimizer on the worker has already computed.
enum class Rule { add, sgd, adagrad, rmsprop, adam };

// One parameter group's hyper-parameters at one step, under torch's names.
struct Settings {
  Rule rule;
  double lr, weight_decay, eps, momentum, dampening, alpha, beta1, beta2, lr_decay,
      initial_accumulator_value;
  bool maximize, nesterov, centered, amsgrad, decoupled_weight_decay;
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
  float operator()(float w, float g) const { return sign * g + decay * w; }
};

struct Add {
  static constexpr int kSlots = 0;
  void operator()(float& w, float change, State&, bool) const { w += change; }
};

template <bool kMomentum>
struct Sgd {
  static constexpr int kSlots = kMomentum;
  Direction direction;
  float lr, momentum, undamped, of_gradient, of_buffer;

  Sgd(const Settings& s)
      : direction(s), lr(s.lr), momentum(s.momentum), undamped(1 - s.dampening),
        of_gradient(s.nesterov), of_buffer(s.nesterov ? s.momentum : 1) {}

  void operator()(float& w, float g, State& state, bool first) const {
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

  void operator()(float& w, float g, State& state, bool) const {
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

  void operator()(float& w, float g, State& state, bool) const {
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
    eps = sparse ? s.eps : s.eps * correction;
  }

  void operator()(float& w, float g, State& state, bool) const {
    g = direction(w, g);
    state.a += rate1 * (g - state.a);
    float square = state.b = beta2 * state.b + rate2 * g * g;
    if constexpr (kAmsgrad) square = state.c = state.c > square ? state.c : square;
    w = shrink * w - step_size * state.a / (std::sqrt(square) + eps);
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
      return f(Adagrad(s, step));
    case Rule::rmsprop:
      if (s.centered) return momentum ? f(RmsProp<true, true>(s)) : f(RmsProp<true, false>(s));
      return momentum ? f(RmsProp<false, true>(s)) : f(RmsProp<false, false>(s));
    case Rule::adam:
      return s.amsgrad ? f(Adam<true>(s, step, sparse)) : f(Adam<false>(s, step, sparse));
    case Rule::add:
      break;
  }
  return f(Add());
}

// How many floats of state the rule keeps for each weight.
inline int slots_of(const Settings& s) {
  return with_rule(s, 1, false, [](auto rule) { return decltype(rule)::kSlots; });
}

}  // namespace fleetps
