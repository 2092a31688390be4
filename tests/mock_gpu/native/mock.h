// What the parts of the mock share. They include NVIDIA's headers, so that the compiler checks each signature.
#pragma once

#include <stdlib.h>
#include <string.h>

#include <cuda_runtime_api.h>

#define DEVICE_COUNT 2

// The settings that launch.py puts in the environment.
int compute_capability(void); // 86 for 8.6
size_t memory_per_device(void);

// A handle of a library or a stream. Torch only needs it to differ from null and from every other.
static inline void *new_handle(void) { return malloc(1); }
