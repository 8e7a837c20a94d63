#include "plan/costs/model.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string_view>

namespace sgemm {
namespace {

struct Weight {
  std::string_view name;
  double value;
};

struct Row {
  std::string_view name, path;
  Weight weights[std::tuple_size_v<Amounts>];
};

constexpr Row kRows[] = {
#include "plan/costs/weights.inc"
};

// What follows an architecture's name. The bits of the index say that the code was built for an
// older GPU, and that the card's tensor rate is not the usual one.
constexpr const char* kKinds[] = {"", " from PTX", " at another rate", " at another rate from PTX"};

const std::vector<std::string>& names() {
  static const auto& all = *[] {
    auto* names = new std::vector<std::string>;
    for (const Architecture& x : architectures()) {
      for (const char* kind : kKinds) names->push_back(std::string(x.name) + kind);
    }
    return names;
  }();
  return all;
}

size_t index_of(std::string_view name) {
  return std::find(names().begin(), names().end(), name) - names().begin();
}

size_t index_of(const Device& device) {
  const Architecture& usual = device.architecture();
  return std::size(kKinds) * (&usual - architectures().data()) +
         !device.has(usual.features | usual.specific_features) +
         2 * (device.tensor_ratio != usual.tensor_ratio);
}

// For each name, if weights.inc has one.
std::vector<std::optional<double>> weights_of(const Term& term) {
  std::vector<std::optional<double>> found(names().size());
  for (const Row& row : kRows) {
    if (row.path != term.row) continue;
    for (const Weight& weight : row.weights) {
      if (weight.name == term.name) found.at(index_of(row.name)) = weight.value;
    }
  }
  return found;
}

}  // namespace

std::string weights_name(const Device& device) { return names()[index_of(device)]; }

Model::Model(const std::string& row, std::vector<Term> terms) : terms_(std::move(terms)) {
  for (size_t i = 0; i < terms_.size(); ++i) {
    if (terms_[i].row.empty()) terms_[i].row = row;
    by_limit_[static_cast<int>(terms_[i].limit)].push_back(i);
  }
  const size_t hopper = index_of("Hopper"), mma_sync = index_of("Hopper from PTX");
  by_name_.resize(names().size());
  for (size_t i = 0; i < terms_.size(); ++i) {
    const std::vector<std::optional<double>> own = weights_of(terms_[i]);
    const double guess = terms_[i].guess, hoppers = own[hopper].value_or(guess);
    for (size_t j = 0; j < own.size(); ++j) {
      OfName& x = by_name_[j];
      x.borrowed.at(i) = j == hopper     ? guess
                         : j == mma_sync ? hoppers
                                         : own[mma_sync].value_or(hoppers);
      x.weights[i] = own[j].value_or(x.borrowed[i]);
      x.are_own &= own[j].has_value();
    }
  }
}

Model::OfName& Model::of(const Device& device) const { return by_name_[index_of(device)]; }

// Code for sm_75 has other mainloops than the sm_80 code that a newer GPU's weights are from.
bool Model::is_fitted(const Device& device) const {
  return of(device).are_own &&
         device.has(device.architecture().features & (kFloat16Mma | kTf32Mma));
}

// benchmarks/costs/fit.py mirrors this.
double Model::seconds(const Amounts& amounts, const Amounts& weights) const {
  const auto sum = [&](Limit limit) {
    double total = 0;
    for (const int i : by_limit_[static_cast<int>(limit)]) total += weights[i] * amounts[i];
    return total;
  };
  const double throughput = sum(Limit::kThroughput), latency = sum(Limit::kLatency),
               memory = sum(Limit::kMemory);
  return sum(Limit::kAdded) +
         std::sqrt(throughput * throughput + latency * latency + memory * memory);
}

}  // namespace sgemm
