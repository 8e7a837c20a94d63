// The form of every cost model. Code counts what a call has to do, and a Model weighs each amount
// by a constant that `python -m benchmarks.costs` has fitted to measured times.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/device.h"

namespace sgemm {

constexpr double kMicrosecond = 1e-6;

// The time is the sum of the added terms, and the norm of the other three sums: those limits
// overlap, and the worst of them counts most.
enum class Limit { kAdded, kThroughput, kLatency, kMemory };

struct Term {
  const char* name;
  double guess;  // the weight until one is fitted, and where the fit starts
  Limit limit = Limit::kAdded;
  // Of weights.inc, as a path such as "attention/ours/forward". The fit draws the weights of one
  // name together, the more so the more of their paths they share.
  std::string row = {};
};

// One for each term, in seconds: a count of microseconds, or work at the device's peak rates, so
// that weights fitted on one GPU carry to another.
using Amounts = std::array<double, 23>;

// The name in weights.inc of the weights for a GPU with the code that it loads: its architecture's,
// and more where that code is an older GPU's, as in "Hopper from PTX", or its tensor rate is cut.
std::string weights_name(const Device& device);

class Model {
 public:
  // `row` is for the terms that have none.
  Model(const std::string& row, std::vector<Term> terms);

  const std::vector<Term>& terms() const { return terms_; }

  // Any that it lacks are borrowed.
  const Amounts& weights(const Device& device) const { return of(device).weights; }
  // From the mma.sync code as a Hopper runs it, or else from Hopper's own, or else the guesses.
  const Amounts& borrowed_weights(const Device& device) const { return of(device).borrowed; }
  // It has its own, and they were fitted to the code that it loads.
  bool is_fitted(const Device& device) const;

  double seconds(const Amounts& amounts, const Amounts& weights) const;

  // For the fit to try weights without a rebuild. No other thread may be using the model.
  void set_weights(const Device& device, const Amounts& weights) {
    of(device).weights = weights, of(device).are_own = true;
  }

 private:
  struct OfName {
    Amounts weights{}, borrowed{};
    bool are_own = true;
  };
  OfName& of(const Device& device) const;

  std::vector<Term> terms_;
  std::vector<int> by_limit_[4];  // the terms' numbers
  mutable std::vector<OfName> by_name_;
};

struct Estimate {
  const Model* model;
  Amounts amounts;

  double seconds(const Device& device) const {
    return model->seconds(amounts, model->weights(device));
  }
};

}  // namespace sgemm
