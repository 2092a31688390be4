// The devices and what they say of themselves: an H100's limits, with the chosen compute capability and memory.
#include "mock.h"

static __thread int current_device;

int compute_capability(void) { return atoi(getenv("MOCK_GPU_SM")); }

size_t memory_per_device(void) { return strtoull(getenv("MOCK_GPU_MEMORY"), NULL, 10); }

cudaError_t cudaGetDeviceCount(int *count) {
    *count = DEVICE_COUNT;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= DEVICE_COUNT)
        return cudaErrorInvalidDevice;
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "Mock GPU",
        .major = compute_capability() / 10,
        .minor = compute_capability() % 10,
        .totalGlobalMem = memory_per_device(),
        .l2CacheSize = 50 << 20,
        .multiProcessorCount = 132,
        .warpSize = 32,
        .maxGridSize = {0x7fffffff, 0xffff, 0xffff},
        .maxThreadsDim = {1024, 1024, 64},
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .regsPerBlock = 64 << 10,
        .regsPerMultiprocessor = 64 << 10,
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = 227 << 10,
        .sharedMemPerMultiprocessor = 228 << 10,
    };
    return cudaSuccess;
}

static int attribute_of(const struct cudaDeviceProp *properties, enum cudaDeviceAttr attribute) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
        return properties->major;
    case cudaDevAttrComputeCapabilityMinor:
        return properties->minor;
    case cudaDevAttrMultiProcessorCount:
        return properties->multiProcessorCount;
    case cudaDevAttrWarpSize:
        return properties->warpSize;
    case cudaDevAttrMaxGridDimX:
        return properties->maxGridSize[0];
    case cudaDevAttrMaxSharedMemoryPerBlock:
        return properties->sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
        return properties->sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
        return properties->sharedMemPerMultiprocessor;
    default: // Most others are limits that a launch is divided by, so zero would not do.
        return properties->maxThreadsPerBlock;
    }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    struct cudaDeviceProp properties;
    cudaGetDeviceProperties(&properties, device);
    *value = attribute_of(&properties, attribute);
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can_access, int device, int peer) {
    *can_access = 0;
    return cudaSuccess;
}

// Kernels do nothing, but torch and CUB size their launches by these two answers.

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = (struct cudaFuncAttributes){
        .binaryVersion = compute_capability(),
        .ptxVersion = compute_capability(),
        .maxThreadsPerBlock = 1024,
        .numRegs = 32,
    };
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int block_size,
                                                                   size_t shared_bytes, unsigned flags) {
    *blocks = 2;
    return cudaSuccess;
}
