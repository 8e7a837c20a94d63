#include "runtime/runtime.h"

#include <map>
#include <mutex>
#include <tuple>

#include "runtime/check.cuh"
#include "runtime/launch.cuh"
#include "runtime/probe.h"
#include "runtime/tensor_map.h"

namespace sgemm {
namespace {

// Never launched. Its attributes show which of the compiled architectures a GPU loads.
constexpr int kSpecificMark = 64;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __launch_bounds__(kSpecificMark) marker() {}
#else
__global__ void marker() {}
#endif

// Unlike a lack of memory, these will not pass.
bool means_no_code(cudaError_t status) {
  return status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
         status == cudaErrorUnsupportedPtxVersion || status == cudaErrorInvalidPtx ||
         status == cudaErrorJitCompilerNotFound || status == cudaErrorJitCompilationDisabled;
}

Device query_device(int index) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, index), "reading the GPU's attributes");
    return value;
  };
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, index), "reading the GPU's properties");

  Device device;
  device.name = properties.name;
  device.index = index;
  device.capability = properties.major * 10 + properties.minor;
  device.sm_count = properties.multiProcessorCount;
  device.shared_per_block = properties.sharedMemPerBlockOptin;
  device.shared_per_sm = properties.sharedMemPerMultiprocessor;
  device.l2_bytes = properties.l2CacheSize;
  // Some drivers report a clock or a bus of 0, as where the GPU shares the CPU's memory.
  constexpr double kUsualKilohertz = 1.5e6, kUsualFlopsPerByte = 30;
  const int kilohertz = attribute(cudaDevAttrClockRate);
  device.fma_flops = 2e3 * device.architecture().fma_lanes * device.sm_count *
                     (kilohertz > 0 ? kilohertz : kUsualKilohertz);
  device.tensor_ratio = device.architecture().tensor_ratio;  // until it is probed
  device.float64_ratio = 1.0 / std::max(attribute(cudaDevAttrSingleToDoublePrecisionPerfRatio), 1);
  device.bytes_per_second =
      2e3 * attribute(cudaDevAttrMemoryClockRate) * properties.memoryBusWidth / 8;
  if (device.bytes_per_second <= 0) device.bytes_per_second = device.fma_flops / kUsualFlopsPerByte;

  cudaFuncAttributes loaded;
  const cudaError_t status = cudaFuncGetAttributes(&loaded, marker);
  if (means_no_code(status)) {
    cudaGetLastError();
    return device;
  }
  check(status, "loading the kernels");
  device.code_capability = loaded.ptxVersion;
  device.code_is_specific = loaded.maxThreadsPerBlock == kSpecificMark;
  return device;
}

Device probed(Device device) {
  if (!(architecture_of(device.code_capability).features & kFloat16Mma)) return device;
  TensorReading reading;
  report_launches([&] { reading = probe_tensor_cores(device); });  // it is no part of a call
  device.tensor_ratio = tensor_ratio_of(reading.clocks, device.architecture());
  device.tensor_sums = tensor_sums_of(reading.sums, device);
  return device;
}

// Over 48 KB a kernel must opt in, once on each device.
void allow_shared_bytes(const void* kernel, size_t bytes, const Device& device) {
  static std::mutex mutex;
  static auto& allowed = *new std::map<std::pair<const void*, int>, std::pair<size_t, size_t>>;
  const std::lock_guard<std::mutex> lock(mutex);
  auto& [static_bytes, most] = allowed[{kernel, device.index}];
  if (most == 0) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel), "reading a kernel's attributes");
    static_bytes = attributes.sharedSizeBytes;
  }
  if (static_bytes + bytes > device.shared_per_block) {
    throw std::runtime_error("a launch needs " + std::to_string(static_bytes + bytes) +
                             " bytes of shared memory, and the GPU has " +
                             std::to_string(device.shared_per_block));
  }
  if (bytes <= most) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "raising a kernel's shared memory limit");
  most = bytes;
}

// Over 8 blocks a kernel must opt in. It takes too little time to be worth remembering.
void allow_large_clusters(const void* kernel) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
        "allowing a kernel large clusters");
}

// A power of two. Each block of the marker fills an SM, so the answer holds for any kernel.
int largest_cluster(const Device& device, void* stream) {
  if (!device.has(kClusters)) return 1;
  const void* kernel = reinterpret_cast<const void*>(marker);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             device.shared_per_block),
        "raising a kernel's shared memory limit");
  allow_large_clusters(kernel);
  const cudaLaunchConfig_t config{
      dim3(1024), dim3(32), device.shared_per_block, static_cast<cudaStream_t>(stream), nullptr, 0};
  int most = 0, blocks = 1;
  check(cudaOccupancyMaxPotentialClusterSize(&most, kernel, &config),
        "asking for the largest cluster");
  while (2 * blocks <= most) blocks *= 2;
  return blocks;
}

// Through the runtime, so that the library loads on a machine with no driver. Null if the driver
// is older than `version`.
template <class... Parameters>
auto find_in_driver(const char* name, [[maybe_unused]] int version) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  if (cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault)) {
#else
  if (cudaGetDriverEntryPoint(name, &function, cudaEnableDefault)) {
#endif
    cudaGetLastError();
  }
  return reinterpret_cast<int (*)(Parameters...)>(function);
}

template <class... Parameters>
auto driver_function(const char* name) {
  if (const auto function = find_in_driver<Parameters...>(name, 12000)) return function;
  throw std::runtime_error(std::string("the CUDA driver has no ") + name);
}

// Only a green context withholds any, and drivers before 12.4 have none.
int withheld_sms(const Device& device, void* stream) {
  struct Resource {  // the driver's CUdevResource
    int header[24], sm_count, rest[11];
  } resource{};
  constexpr int kSms = 1;
  static const auto get_context = driver_function<void*, void**>("cuStreamGetCtx");
  static const auto get = find_in_driver<void*, Resource*, int>("cuCtxGetDevResource", 12040);
  void* context = nullptr;
  if (!get || get_context(stream, &context) || get(context, &resource, kSms)) return 0;
  return std::max(device.sm_count - resource.sm_count, 0);
}

// The handle of this thread's context, and its id, since a later context may get the same handle.
// A thread that has made no CUDA call, such as autograd's, has none. Only then is the device set,
// because that would also replace a green context.
std::pair<void*, unsigned long long> bound_context(int index) {
  static const auto get_current = driver_function<void**>("cuCtxGetCurrent");
  static const auto get_id = driver_function<void*, unsigned long long*>("cuCtxGetId");
  void* context = nullptr;
  get_current(&context);
  if (!context) {
    check(cudaSetDevice(index), "binding the GPU's context");
    get_current(&context);
  }
  unsigned long long id = 0;
  get_id(context, &id);
  return {context, id};
}

LaunchReport describe(const void* kernel, const Grid& grid) {
  const int threads = grid.threads.x * grid.threads.y * grid.threads.z;
  cudaFuncAttributes attributes;
  const char* function = "";
  int resident_blocks = 0;
  check(cudaFuncGetAttributes(&attributes, kernel), "reading a kernel's attributes");
#if CUDART_VERSION >= 12030
  check(cudaFuncGetName(&function, kernel), "reading a kernel's name");
#endif
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident_blocks, kernel, threads,
                                                      grid.shared_bytes),
        "computing a kernel's occupancy");
  return {function,
          grid.blocks,
          threads,
          attributes.numRegs,
          attributes.sharedSizeBytes + grid.shared_bytes,
          attributes.localSizeBytes,
          resident_blocks};
}

thread_local std::vector<LaunchReport>* active_reports = nullptr;

}  // namespace

const Device& device_facts(int index, void* stream) {
  // A stream belongs to a context, except the default one, which follows the thread's.
  const std::tuple place{index, bound_context(index), stream};
  static std::mutex mutex;
  // Never freed, since other threads may still launch while the process exits.
  static auto& by_place = *new std::map<std::remove_const_t<decltype(place)>, const Device*>;
  static auto& gpus = *new std::map<int, Device>;
  // Plans are remembered by a Device's address, so places with the same facts share one.
  static auto& shared = *new std::map<std::tuple<int, int, int>, Device>;

  const std::lock_guard<std::mutex> lock(mutex);
  const Device*& facts = by_place[place];
  if (!facts) {
    if (!gpus.count(index)) gpus.emplace(index, probed(query_device(index)));
    Device device = gpus.at(index);
    device.cluster_blocks = largest_cluster(device, stream);
    device.withheld_sms = withheld_sms(device, stream);
    const std::tuple differences{index, device.cluster_blocks, device.withheld_sms};
    facts = &shared.try_emplace(differences, device).first->second;
  }
  return *facts;
}

TensorMap tensor_map(Input matrices, int64_t batch, int64_t rows, int64_t cols, Box box) {
  static const auto encode =
      driver_function<TensorMap*, int, unsigned, const void*, const int64_t*, const int64_t*,
                      const int*, const int*, int, int, int, int>("cuTensorMapEncodeTiled");
  // The values of the driver's enums.
  constexpr int kFloat32 = 7, kNoInterleave = 0, kPlain = 0, kSwizzle128 = 3, kZeroFill = 0;
  constexpr int kFetch128 = 2, kFetch256 = 3;
  // Swizzled boxes are read in neighbouring pairs, so L2 fetches for both at once.
  const int swizzle = box.is_swizzled ? kSwizzle128 : kPlain;
  const int fetch = box.is_swizzled ? kFetch256 : kFetch128;
  if (matrices.batch_stride == 0) batch = 1;
  const int64_t sizes[] = {cols, rows, batch};
  const int64_t strides[] = {4 * matrices.row_stride,
                             4 * (batch > 1 ? matrices.batch_stride : matrices.row_stride)};
  const int sides[] = {box.cols, box.rows, 1}, steps[] = {1, 1, 1};
  TensorMap map;
  if (const int error = encode(&map, kFloat32, 3, matrices.data, sizes, strides, sides, steps,
                               kNoInterleave, swizzle, fetch, kZeroFill)) {
    throw std::runtime_error("CUDA driver error " + std::to_string(error) +
                             " while describing an operand for bulk copies");
  }
  return map;
}

std::vector<LaunchReport> report_launches(const std::function<void()>& work) {
  std::vector<LaunchReport> reports;
  struct Restore {
    std::vector<LaunchReport>* outer;
    ~Restore() { active_reports = outer; }
  } restore{active_reports};
  active_reports = &reports;
  work();
  return reports;
}

void launch_untyped(const void* kernel, const Grid& grid, const Context& context,
                    void** arguments) {
  if (grid.blocks > INT32_MAX) throw std::runtime_error("a launch needs over 2^31 blocks");
  if (grid.shared_bytes > 0) allow_shared_bytes(kernel, grid.shared_bytes, context.device);
  if (grid.cluster_blocks > 8) allow_large_clusters(kernel);
  if (active_reports) active_reports->push_back(describe(kernel, grid));

  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{dim3(grid.blocks), grid.threads,
                            grid.shared_bytes, static_cast<cudaStream_t>(context.stream),
                            attributes,        0};
  if (grid.cluster_blocks > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  }
  if (grid.is_cooperative) {
    cudaLaunchAttribute& together = attributes[config.numAttrs++];
    together.id = cudaLaunchAttributeCooperative;
    together.val.cooperative = 1;
  } else if (grid.starts_early && context.device.has(kDependentLaunch)) {
    // Older code has no wait in it, even when a newer GPU runs it.
    cudaLaunchAttribute& early = attributes[config.numAttrs++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace sgemm
