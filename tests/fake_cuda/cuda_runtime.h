// The CUDA calls that csrc/runtime/runtime.cu makes, answered from a script that a test writes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#define CUDART_VERSION 13000
#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __align__(bytes)

// Script in test_runtime.py has the same fields.
struct Script {
  int loading_error;    // what loading a kernel gives
  int attribute_error;  // what raising a kernel's shared memory limit gives
  int last_error;       // what the next caller of cudaGetLastError() would see
  int context;          // the thread's: 0 for none, and 1 for the primary one
  int largest_cluster;  // in that context
  int shared_limit;     // the last one that was set
  int missing_clocks;   // a bit for each cudaDeviceAttr that reads 0
  int capability;
  int probes;                                      // so far
  int fraction_bits, step, truncates, mma_clocks;  // what the probe reads
};
extern "C" Script script;

enum cudaError_t : int {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorInvalidDeviceFunction = 98,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorInvalidPtx = 218,
  cudaErrorJitCompilerNotFound = 221,
  cudaErrorUnsupportedPtxVersion = 222,
  cudaErrorJitCompilationDisabled = 223,
};
enum cudaDeviceAttr {
  cudaDevAttrClockRate,
  cudaDevAttrMemoryClockRate,
  cudaDevAttrSingleToDoublePrecisionPerfRatio
};
enum {
  cudaEnableDefault,
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributeNonPortableClusterSizeAllowed,
  cudaLaunchAttributeClusterDimension,
  cudaLaunchAttributeCooperative,
  cudaLaunchAttributeProgrammaticStreamSerialization,
};

using cudaStream_t = void*;

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

struct cudaDeviceProp {
  const char* name = "Scripted GPU";
  int major = script.capability / 10, minor = script.capability % 10, multiProcessorCount = 132,
      l2CacheSize = 50 << 20;
  int memoryBusWidth = 5120;
  size_t sharedMemPerBlockOptin = 227 << 10, sharedMemPerMultiprocessor = 228 << 10;
};

struct cudaFuncAttributes {
  int ptxVersion = 0, maxThreadsPerBlock = 0, numRegs = 0;
  size_t sharedSizeBytes = 0, localSizeBytes = 0;
};

struct cudaLaunchAttribute {
  int id;
  struct {
    dim3 clusterDim;
    int cooperative, programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

// A failed call leaves its error behind, as the real ones do.
inline cudaError_t answer(int error = cudaSuccess) {
  if (error) script.last_error = error;
  return static_cast<cudaError_t>(error);
}

inline int cudaGetLastError() { return std::exchange(script.last_error, 0); }
inline const char* cudaGetErrorString(cudaError_t) { return "the scripted error"; }
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp*, int) { return answer(); }
inline cudaError_t cudaFuncGetName(const char**, const void*) { return answer(); }
inline cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(...) { return answer(); }

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  const int usual = which == cudaDevAttrSingleToDoublePrecisionPerfRatio ? 64 : 2'000'000;
  *value = script.missing_clocks >> which & 1 ? 0 : usual;
  return answer();
}

inline cudaError_t cudaSetDevice(int) {
  script.context = 1;
  return answer();
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  if (!script.loading_error) attributes->ptxVersion = script.capability;
  attributes->sharedSizeBytes = 1000;
  return answer(script.loading_error);
}

inline cudaError_t cudaFuncSetAttribute(const void*, int attribute, int bytes) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return answer();
  if (!script.attribute_error) script.shared_limit = bytes;
  return answer(script.attribute_error);
}

inline cudaError_t cudaOccupancyMaxPotentialClusterSize(int* blocks, ...) {
  *blocks = script.largest_cluster;
  return answer();
}

inline cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  const bool fits = config->dynamicSmemBytes <= static_cast<size_t>(script.shared_limit);
  return answer(fits ? cudaSuccess : cudaErrorInvalidValue);
}

// Every context has the same handle, as a new one may after the last was destroyed.
inline int current_context(void** context) {
  *context = script.context ? &script : nullptr;
  return 0;
}

inline int context_id(void*, unsigned long long* id) {
  *id = script.context;
  return 0;
}

inline int stream_context(void*, void** context) { return current_context(context); }

inline cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, int, int) {
  if (!std::strcmp(name, "cuStreamGetCtx")) *function = reinterpret_cast<void*>(stream_context);
  if (!std::strcmp(name, "cuCtxGetCurrent")) *function = reinterpret_cast<void*>(current_context);
  if (!std::strcmp(name, "cuCtxGetId")) *function = reinterpret_cast<void*>(context_id);
  return answer();
}
