// Device memory is host memory that is mapped and left untouched, so a model of any size takes next to none.
#include "mock.h"

#include <pthread.h>
#include <sys/mman.h>

// Larger copies and fills are skipped, since they would touch the pages. Smaller ones carry indices, lengths and masks.
#define LARGEST_WRITE (1 << 20)
#define PINNED DEVICE_COUNT // in place of a device's index, for pinned host memory

typedef struct Block {
    char *start;
    size_t size;
    int owner;
    struct Block *next;
} Block;

static Block *blocks;
static size_t used[DEVICE_COUNT + 1];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // the backward engine has a thread for each device

// The link to the block that holds an address, or the null link at the end of the list.
static Block **find(const char *address) {
    Block **link = &blocks;
    while (*link && !((*link)->start <= address && address < (*link)->start + (*link)->size))
        link = &(*link)->next;
    return link;
}

static cudaError_t allocate(void **pointer, size_t size, int owner) {
    *pointer = NULL;
    if (size == 0)
        return cudaSuccess;
    pthread_mutex_lock(&lock);
    if (owner == PINNED || size <= memory_per_device() - used[owner]) {
        char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (start == MAP_FAILED) { // The host's refusal must not pass for a full GPU.
            pthread_mutex_unlock(&lock);
            return cudaErrorOperatingSystem;
        }
        Block *block = malloc(sizeof *block);
        *block = (Block){start, size, owner, blocks};
        blocks = block;
        used[owner] += size;
        *pointer = start;
    }
    pthread_mutex_unlock(&lock);
    return *pointer ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
    int device;
    cudaGetDevice(&device);
    return allocate(pointer, size, device);
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) { return allocate(pointer, size, PINNED); }

cudaError_t cudaFree(void *pointer) {
    pthread_mutex_lock(&lock);
    Block **link = find(pointer), *block = *link;
    if (block) {
        *link = block->next;
        used[block->owner] -= block->size;
        munmap(block->start, block->size);
    }
    pthread_mutex_unlock(&lock);
    cudaError_t result = block || !pointer ? cudaSuccess : cudaErrorInvalidValue;
    free(block);
    return result;
}

cudaError_t cudaFreeHost(void *pointer) { return cudaFree(pointer); }

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    int device;
    cudaGetDevice(&device);
    pthread_mutex_lock(&lock);
    *total = memory_per_device();
    *available = *total - used[device];
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    pthread_mutex_lock(&lock);
    const Block *block = *find(pointer);
    if (block) {
        attributes->type = block->owner == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
        attributes->device = block->owner == PINNED ? 0 : block->owner;
    }
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
    if (size <= LARGEST_WRITE)
        memmove(target, source, size);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    return cudaMemcpy(target, source, size, kind);
}

cudaError_t cudaMemcpyPeerAsync(void *target, int target_device, const void *source, int source_device, size_t size,
                                cudaStream_t stream) {
    return cudaMemcpy(target, source, size, cudaMemcpyDeviceToDevice);
}

cudaError_t cudaMemset(void *target, int value, size_t size) {
    if (size <= LARGEST_WRITE)
        memset(target, value, size);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t stream) {
    return cudaMemset(target, value, size);
}
