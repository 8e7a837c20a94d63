// Costing a hundred plans takes about as long as a small product does, and programs repeat shapes.
#include <string_view>
#include <unordered_map>

#include "core/reshape.h"
#include "plan/costs/choices.h"
#include "plan/grouped.h"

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

// Each place that calls this has a table of its own.
template <class Compute>
auto remembered(const Key& key, Compute compute) {
  constexpr size_t kMostEntries = 16384;  // about 8 MB of plans
  thread_local std::unordered_map<Key, decltype(compute()), Hash> table;
  if (const auto found = table.find(key); found != table.end()) return found->second;
  if (table.size() == kMostEntries) table.clear();
  return table.emplace(key, compute()).first->second;
}

}  // namespace

Plan remembered_plan(const Request& request, const Device& device) {
  return remembered(key_of(request, device), [&] { return plan(request, device); });
}

GroupedPlan plan_groups(const GroupedProblem& p, const Device& device, size_t workspace_cap) {
  const float axis = p.axis == GroupedAxis::kRows;  // in the place of beta
  const Problem batch{p.groups, p.m, p.n, p.k, 1, axis, p.a, p.b, {}, p.d};
  return remembered(key_of({batch, {}, workspace_cap}, device),
                    [&] { return group_candidates(p, device, workspace_cap).at(0); });
}

bool is_clear_win(const Problem& p, const Device& device) {
  return remembered(key_of({p}, device), [&] {
    return plan({p, {Policy::kIeee}}, device).seconds > kClearMargin * plan({p}, device).seconds;
  });
}

}  // namespace sgemm
