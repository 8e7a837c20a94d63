// What enable()'s overrides share: the switch that they read, and their place in the dispatcher.
#pragma once

#include <c10/core/DispatchKeySet.h>
#include <torch/library.h>

#include <atomic>
#include <optional>

#include "plan/planner.h"

namespace sgemm {

// Process-wide, since backward passes run on other threads. CPU products look at it too, so it has
// no lock, which a forked child could find taken for good.
class Switch {
 public:
  static void turn_on(const Choice& choice, bool on_cpu) {
    const auto kernel = choice.kernel ? choice.kernel - kernel_table().data() : 0;
    setting_ =
        Setting{true, on_cpu, static_cast<uint8_t>(choice.policy), static_cast<uint8_t>(kernel)};
  }
  static void turn_off() { setting_ = Setting{false, setting_.load().on_cpu, 0, 0}; }

  // The one that it was last turned on for.
  static c10::DeviceType device_type() { return setting_.load().on_cpu ? c10::kCPU : c10::kCUDA; }

  // None while it is off.
  static std::optional<Choice> choice() { return choice_of(setting_); }

  // For the keys past the overrides. None for other devices too, and for sparse, nested and fake
  // tensors.
  static std::optional<Choice> choice_for(c10::DispatchKeySet keys) {
    const Setting now = setting_;
    const auto backend = now.on_cpu ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA;
    return keys.highestPriorityTypeId() == backend ? choice_of(now) : std::nullopt;
  }

 private:
  struct alignas(4) Setting {
    bool is_on, on_cpu;
    uint8_t policy, kernel;
  };

  static std::optional<Choice> choice_of(Setting now) {
    if (!now.is_on) return std::nullopt;
    const auto policy = static_cast<Policy>(now.policy);
    return Choice{policy, policy == Policy::kNamed ? &kernel_table()[now.kernel] : nullptr};
  }

  static inline std::atomic<Setting> setting_{Setting{}};
};

// Overrides stay, and pass everything on, once switched off: the dispatcher would free a removed
// kernel under any thread that is still running it.
inline torch::Library& lasting_aten_library(c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
}

// The first enable() calls each of these, to register the overrides of those ops.
void override_attention();
void override_grouped_queries();
void override_convolutions();
void override_grouped();
void override_solvers();  // unless a call by name has come first

// The keys that reach torch's own kernel.
inline c10::DispatchKeySet past_overrides(c10::DispatchKeySet keys) {
  return keys &
         c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
}

}  // namespace sgemm
