#include "runtime/runtime.h"

#include <map>
#include <mutex>
#include <tuple>

#include "runtime/launch.cuh"
#include "runtime/tensor_map.h"

namespace sgemm {
namespace {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so it must not surface again in someone else's check
  throw std::runtime_error(std::string("CUDA error while ") + doing + ": " +
                           cudaGetErrorString(status));
}

// Never launched. Its attributes show which of the compiled architectures a GPU loads.
constexpr int kSpecificMark = 64;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __launch_bounds__(kSpecificMark) probe() {}
#else
__global__ void probe() {}
#endif

// An H20 is a Hopper with most of its tensor cores' rate cut.
double tensor_ratio(const Device& device) {
  const size_t at = device.name.find("H20");
  const bool is_h20 = at != std::string::npos && device.name.find("H200") != at;
  return is_h20 ? 1.7 : device.architecture().tensor_ratio;
}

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
  device.tensor_ratio = tensor_ratio(device);
  device.tensor_sums = device.capability < 90 ? TensorSums::kAmpere : TensorSums::kHopper;
  device.bytes_per_second =
      2e3 * attribute(cudaDevAttrMemoryClockRate) * properties.memoryBusWidth / 8;
  if (device.bytes_per_second <= 0) device.bytes_per_second = device.fma_flops / kUsualFlopsPerByte;

  cudaFuncAttributes loaded;
  const cudaError_t status = cudaFuncGetAttributes(&loaded, probe);
  if (means_no_code(status)) {
    cudaGetLastError();
    return device;
  }
  check(status, "loading the kernels");
  device.code_capability = loaded.ptxVersion;
  device.code_is_specific = loaded.maxThreadsPerBlock == kSpecificMark;
  return device;
}

// Over 48 KB a kernel must opt in, once on each device.
void allow_shared_bytes(const void* kernel, size_t bytes, int device) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, size_t> allowed;
  const std::lock_guard<std::mutex> lock(mutex);
  size_t& most = allowed[{kernel, device}];
  if (bytes <= most) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "raising a kernel's shared memory limit");
  most = bytes;
}

// A power of two. Each block of the probe fills an SM, so the answer holds for any kernel.
int largest_cluster(const Device& device, void* stream) {
  if (!device.has(kClusters)) return 1;
  const void* kernel = reinterpret_cast<const void*>(probe);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             device.shared_per_block),
        "raising a kernel's shared memory limit");
  const cudaLaunchConfig_t config{
      dim3(1024), dim3(32), device.shared_per_block, static_cast<cudaStream_t>(stream), nullptr, 0};
  int most = 0, blocks = 1;
  check(cudaOccupancyMaxPotentialClusterSize(&most, kernel, &config),
        "asking for the largest cluster");
  while (2 * blocks <= most) blocks *= 2;
  return blocks;
}

// Through the runtime, so that the library loads on a machine with no driver.
template <class... Parameters>
auto driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
        "opening the driver");
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), "opening the driver");
#endif
  if (!function) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
  return reinterpret_cast<int (*)(Parameters...)>(function);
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
  static std::map<std::remove_const_t<decltype(place)>, const Device*> by_place;
  static std::map<int, Device> gpus;
  // Plans are remembered by a Device's address, so places with the same facts share one.
  static std::map<std::pair<int, int>, Device> by_cluster;

  const std::lock_guard<std::mutex> lock(mutex);
  const Device*& facts = by_place[place];
  if (!facts) {
    if (!gpus.count(index)) gpus.emplace(index, query_device(index));
    Device device = gpus.at(index);
    device.cluster_blocks = largest_cluster(device, stream);
    facts = &by_cluster.try_emplace({index, device.cluster_blocks}, device).first->second;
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
  if (grid.shared_bytes > 0) allow_shared_bytes(kernel, grid.shared_bytes, context.device.index);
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
  // Older code has no wait in it, even when a newer GPU runs it.
  if (grid.starts_early && context.device.has(kDependentLaunch)) {
    cudaLaunchAttribute& early = attributes[config.numAttrs++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace sgemm
