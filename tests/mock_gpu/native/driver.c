// The driver and its management library, NVML. Torch looks their functions up by name.
#define _GNU_SOURCE
#include "mock.h"

#include <cuda.h>
#include <dlfcn.h>

// The backward engine requires a context on each device that it runs on.
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    *active = 1;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    static char the_context;
    *context = (CUcontext)&the_context;
    return CUDA_SUCCESS;
}

static CUresult succeed(void) { return CUDA_SUCCESS; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
    void *written = dlsym(RTLD_DEFAULT, name);
    *function = written ? written : (void *)succeed;
    if (status)
        *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

// torch.cuda.device_count() asks NVML first.
int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = DEVICE_COUNT;
    return 0;
}

// Torch lists the device's processes in its out-of-memory error.
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, void *processes) {
    *count = 0;
    return 0;
}
