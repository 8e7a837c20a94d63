// Which op each thread is in, over time. A profile joins this with the GPU's kernels, by the time
// of each launch. torch's profiler could tell the ops too, but not why one was left to torch, and
// it cannot safely be stopped from another thread.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace sgemm {

// Torch's outermost op, or a line of report().
struct Label {
  const char* op = nullptr;      // null between ops
  const char* reason = nullptr;  // only for a line; empty if the call is taken
};

// What it sets holds for this thread until it ends.
class LabelScope {
 public:
  LabelScope() = default;
  LabelScope(const LabelScope&) = delete;
  ~LabelScope();

  void set(Label label);

 private:
  std::optional<Label> outer_;
};

// When a thread got a label: Unix time in nanoseconds, and the thread's id in the system and in
// pthreads, since CUPTI may give either.
using Mark = std::tuple<int64_t, uint32_t, uint32_t, std::string, const char*>;

// For every thread, one recording at a time. It keeps a bounded number of marks.
void start_timeline();
size_t timeline_size();
std::vector<Mark> stop_timeline();

}  // namespace sgemm
