// The part of torch_sgemm._C that replaces the back end, for tests and tools.
#include <pybind11/functional.h>

#include <mutex>

#include "torch/common/route.h"
#include "torch/module.h"
#include "torch/testing/launch_records.h"

namespace sgemm {
namespace {

namespace py = pybind11;
using namespace py::literals;

// None leaves a Decision to its estimate.
using Answer = std::variant<std::monostate, bool, std::function<bool()>>;

// With these, small tensors reach what otherwise takes large ones.
struct Adjustments {
  std::map<Decision, Answer> answers;
  size_t scratch_cap;
  int64_t leaf_order;
  size_t shared_bytes;  // the most that a block may have; a launch that asks for more fails
};

// The GPU, with Adjustments.
class Adjusted : public Backend {
 public:
  explicit Adjusted(Adjustments adjustments, c10::DeviceType type = c10::kCUDA)
      : Backend(type), adjustments(std::move(adjustments)) {}

  const Adjustments adjustments;

  bool decide(Decision decision, bool estimate) const override {
    const Answer& answer = adjustments.answers.at(decision);
    if (const auto* ask = std::get_if<std::function<bool()>>(&answer)) return (*ask)();
    return std::holds_alternative<bool>(answer) ? std::get<bool>(answer) : estimate;
  }
  bool follows_estimates() const override {
    const auto is_open = [](const auto& x) {
      return std::holds_alternative<std::monostate>(x.second);
    };
    return std::all_of(adjustments.answers.begin(), adjustments.answers.end(), is_open);
  }
  size_t scratch_cap() const override { return adjustments.scratch_cap; }
  int64_t leaf_order() const override { return adjustments.leaf_order; }

  const Device& facts(c10::Device device) const override { return held(Backend::facts(device)); }
  Context context(c10::Device device) const override {
    const Context whole = Backend::context(device);
    return {held(whole.device), whole.stream};
  }

 private:
  // Remembered plans outlive a back end, so its facts do too.
  const Device& held(const Device& whole) const {
    const size_t bytes = adjustments.shared_bytes;
    if (whole.shared_per_block <= bytes) return whole;
    static std::mutex mutex;
    static auto& smaller = *new std::map<std::pair<const Device*, size_t>, Device>;
    const std::lock_guard<std::mutex> lock(mutex);
    const auto [found, is_new] = smaller.try_emplace({&whole, bytes}, whole);
    Device& device = found->second;
    if (is_new) device.shared_per_sm -= std::exchange(device.shared_per_block, bytes) - bytes;
    return device;
  }
};

// Serves the CPU's tensors as if they were on an invented GPU, and hands each launch to Python. See
// tests/support/backend.py.
class StandIn final : public Adjusted {
 public:
  StandIn(const Adjusted& like, const Device& facts, py::object kernels)
      : Adjusted(like.adjustments, c10::kCPU), facts_(*new Device(facts)), kernels_(kernels) {}

  const Device& facts(c10::Device) const override { return facts_; }
  Context context(c10::Device) const override { return {facts_, nullptr}; }

  void with_random_numbers(int64_t count, c10::Device, UseGenerator use) const override {
    const py::gil_scoped_acquire gil;
    const auto [seed, offset] = call("draw", count).cast<std::pair<uint64_t, uint64_t>>();
    use({seed}, {offset});
  }

  std::optional<size_t> workspace_bytes(const Launch& launch, const Device&) const override {
    const py::gil_scoped_acquire gil;
    return call("workspace_bytes", record_of(launch)).cast<std::optional<size_t>>();
  }

  c10::DataPtr allocate(size_t bytes) const override {
    const py::gil_scoped_acquire gil;
    call("allocate", bytes);
    c10::DataPtr workspace = Backend::allocate(bytes);
    last_workspace_ = {address_of(workspace.get()), bytes};
    return workspace;
  }

  void launch(const Launch& launch, const Context& context, Operands operands) const override {
    std::vector<Span> storages;
    for (const at::TensorBase* x : operands) {
      storages.push_back(x->defined() ? Span{address_of(x->storage().data()), x->storage().nbytes()}
                                      : Span{});
    }
    const py::gil_scoped_acquire gil;
    call("launch", record_of(launch), storages, context.workspace ? last_workspace_ : Span{});
  }

 private:
  using Span = std::pair<uintptr_t, size_t>;

  // Python's MemoryError stands for a full GPU.
  template <class... Arguments>
  py::object call(const char* method, const Arguments&... arguments) const {
    try {
      return kernels_.attr(method)(arguments...);
    } catch (const py::error_already_set& error) {
      TORCH_CHECK_WITH(OutOfMemoryError, !error.matches(PyExc_MemoryError), "the stand-in is full");
      throw;
    }
  }

  const Device& facts_;
  py::object kernels_;
  mutable Span last_workspace_;
};

Adjusted adjusted(Answer take, Answer take_product, Answer take_depthwise, Answer span_images,
                  Answer unfuse, Answer copy, size_t scratch_cap, int64_t leaf_order,
                  size_t shared_bytes) {
  if (leaf_order < 1 || leaf_order > linalg::kLeafOrder) throw py::value_error("no such leaf");
  return Adjusted({{{Decision::kTake, take},
                    {Decision::kTakeProduct, take_product},
                    {Decision::kTakeDepthwise, take_depthwise},
                    {Decision::kSpanImages, span_images},
                    {Decision::kUnfuse, unfuse},
                    {Decision::kCopy, copy}},
                   scratch_cap,
                   leaf_order,
                   shared_bytes});
}

// As if aten's op took one tensor and gave one, which shows what becomes of an op that torch lacks.
void override_as_unary(const std::string& op) {
  static const Line line{"unary"};
  using at::Tensor;
  override_op(op, line, +[](const Route<Tensor>& route, const Tensor&) { return route.pass_on(); });
}

}  // namespace

void bind_testing(py::module_& module) {
  module.attr("LEAF_ORDER") = linalg::kLeafOrder;
  py::class_<Adjusted>(module, "Backend")
      .def(py::init(&adjusted), py::kw_only(), "take"_a = py::none(), "take_product"_a = py::none(),
           "take_depthwise"_a = py::none(), "span_images"_a = py::none(), "unfuse"_a = py::none(),
           "copy"_a = py::none(), "scratch_cap"_a = kWorkspaceCap,
           "leaf_order"_a = linalg::kLeafOrder, "shared_bytes"_a = SIZE_MAX);
  py::class_<StandIn, Adjusted>(module, "StandIn")
      .def(py::init<const Adjusted&, const Device&, py::object>());
  // None is the GPU itself. The caller keeps the other alive for as long as any thread may use it.
  module.def("replace_backend", [](const Adjusted* other) { replace_backend(other); });
  module.def("override_as_unary", &override_as_unary);
}

}  // namespace sgemm
