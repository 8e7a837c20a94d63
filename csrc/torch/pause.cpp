// Lets a profile hold the main thread still.
#include <atomic>
#include <thread>

#include "torch/common/backend.h"
#include "torch/module.h"

namespace sgemm {

// Holds the main thread between two bytecodes, where neither it nor its backward pass is in a CUDA
// call. This is no Python callback, which would swallow Ctrl-C, and which Dynamo would trace.
void bind_pause(pybind11::module_& module) {
  static std::atomic<bool> is_queued, is_wanted, is_paused, may_capture;
  module.def("ask_for_pause", [](bool on_gpu) {
    is_wanted = true, may_capture = on_gpu;
    const auto pause = [](void*) {
      is_queued = false;
      try {
        if (!is_wanted || (may_capture && is_being_captured(c10::kCUDA))) return 0;
      } catch (const c10::Error&) {
        return 0;
      }
      const pybind11::gil_scoped_release released;
      constexpr int kMostMilliseconds = 5000;  // in case it holds a lock that the asker needs
      is_paused = true;
      for (int waited = 0; is_wanted && waited < kMostMilliseconds; ++waited) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
      is_paused = false;
      return 0;
    };
    if (!is_paused && !is_queued) is_queued = Py_AddPendingCall(pause, nullptr) == 0;
    return is_paused.load();
  });
  module.def("end_pause", [] { is_wanted = false; });
}

}  // namespace sgemm
