// Costing a hundred plans takes about as long as a small product does, and programs repeat shapes.
#include <memory>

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
      4 * b_is_prepared + 2 * (p.alpha == 0) + (p.beta == 0), p.batch, p.m, p.n, p.k);
  add_view(p.a);
  add_view(p.b);
  add_view(p.c);
  add_view(p.d);
  return key;
}

struct Entry {
  Key key{};  // no device is at address 0
  Plan plan;
};

}  // namespace

Plan remembered_plan(const Request& request, const Device& device) {
  constexpr int kIndexBits = 9;
  thread_local const auto entries = std::make_unique<Entry[]>(1 << kIndexBits);
  const Key key = key_of(request, device);
  uint64_t hash = 0;
  for (const uint64_t word : key) hash = (hash ^ word) * 0x9E3779B97F4A7C15 + (hash >> 32);
  Entry& entry = entries[hash >> (64 - kIndexBits)];
  if (entry.key != key) entry = {key, plan(request, device)};
  return entry.plan;
}

}  // namespace sgemm
