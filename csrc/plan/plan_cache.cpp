// Costing a hundred plans takes about as long as a small product does, and programs repeat shapes.
#include <string_view>
#include <unordered_map>

#include "core/reshape.h"
#include "plan/planner.h"

namespace sgemm {
namespace {

// Everything that plan() looks at.
using Key = std::array<uint64_t, 25>;

Key key_of(const Request& request, const Device& device) {
  const auto& [p, choice, workspace_cap, b_is_prepared] = request;
  Key key;
  auto next = key.begin();
  const auto add = [&](auto... values) { ((*next++ = values), ...); };
  const auto add_view = [&](const auto& view) {
    add(reinterpret_cast<uintptr_t>(view.data) % 16, view.row_stride, view.col_stride,
        view.batch_stride);
  };
  add(reinterpret_cast<uintptr_t>(&device), reinterpret_cast<uintptr_t>(choice.kernel),
      static_cast<int>(choice.policy), workspace_cap,
      8 * simplified(p).is_gram() + 4 * b_is_prepared + 2 * (p.alpha == 0) + (p.beta == 0), p.batch,
      p.m, p.n, p.k);
  add_view(p.a);
  add_view(p.b);
  add_view(p.c);
  add_view(p.d);
  return key;
}

struct Hash {
  size_t operator()(const Key& key) const {
    return std::hash<std::string_view>{}({reinterpret_cast<const char*>(key.data()), sizeof(key)});
  }
};

constexpr size_t kMostPlans = 16384;  // about 8 MB

}  // namespace

Plan remembered_plan(const Request& request, const Device& device) {
  thread_local std::unordered_map<Key, Plan, Hash> plans;
  const Key key = key_of(request, device);
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMostPlans) plans.clear();
  return plans.emplace(key, plan(request, device)).first->second;
}

}  // namespace sgemm
