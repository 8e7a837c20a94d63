#include "plan/costs/model.h"

#include <cmath>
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

constexpr const char* kFromPtx = " from PTX";

// Or `otherwise`.
double find_weight(std::string_view name, const Term& term, double otherwise) {
  for (const Row& row : kRows) {
    if (row.name != name || row.path != term.row) continue;
    for (const Weight& weight : row.weights) {
      if (weight.name == term.name) return weight.value;
    }
  }
  return otherwise;
}

bool is_from_ptx(const Device& device) {
  return !device.has(device.architecture().features | device.architecture().specific_features);
}

}  // namespace

std::string weights_name(const Device& device) {
  return std::string(device.architecture().name) + (is_from_ptx(device) ? kFromPtx : "");
}

Model::Model(const std::string& row, std::vector<Term> terms) : terms_(std::move(terms)) {
  for (size_t i = 0; i < terms_.size(); ++i) {
    if (terms_[i].row.empty()) terms_[i].row = row;
    by_limit_[static_cast<int>(terms_[i].limit)].push_back(i);
  }
  const std::string hopper = "Hopper", mma_sync = hopper + kFromPtx;
  by_name_.resize(2 * architectures().size());
  for (size_t i = 0; i < terms_.size(); ++i) {
    const Term& term = terms_[i];
    const double hoppers = find_weight(hopper, term, term.guess);
    const double of_mma_sync = find_weight(mma_sync, term, hoppers);
    for (size_t j = 0; j < by_name_.size(); ++j) {
      const std::string name = std::string(architectures()[j / 2].name) + (j % 2 ? kFromPtx : "");
      const double own = find_weight(name, term, NAN);
      OfName& x = by_name_[j];
      x.borrowed.at(i) = name == hopper ? term.guess : name == mma_sync ? hoppers : of_mma_sync;
      x.weights[i] = std::isnan(own) ? x.borrowed[i] : own;
      x.are_own &= !std::isnan(own);
    }
  }
}

Model::OfName& Model::of(const Device& device) const {
  return by_name_[2 * (&device.architecture() - architectures().data()) + is_from_ptx(device)];
}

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
