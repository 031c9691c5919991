// Device memory and pinned memory.
#include "sim.h"

#define MOST_BLOCKS (1 << 16)
static struct {
  char *start;
  size_t size;
  int kind, device;
} blocks[MOST_BLOCKS];
static _Atomic int block_count;

static cudaError_t allocate(void **pointer, size_t size, int kind) {
  size += 512;  // so that an empty block has an address, and its end lies inside it
  int i = block_count++;
  if (i >= MOST_BLOCKS) {
    fprintf(stderr, "cuda-sim: more than %d allocations\n", MOST_BLOCKS);
    abort();
  }
  // Pages that nothing touches cost nothing, so a dry run can hold a real batch.
  *pointer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED)
    return cudaErrorMemoryAllocation;
  blocks[i].start = *pointer;
  blocks[i].size = size;
  blocks[i].kind = kind;
  blocks[i].device = sim_device;
  return 0;
}

// The block that holds an address, or -1 for ordinary, pageable memory.
int sim_block_of(const void *pointer) {
  for (int i = block_count - 1; i >= 0; i--)
    if ((char *)pointer >= blocks[i].start && (char *)pointer < blocks[i].start + blocks[i].size)
      return i;
  return -1;
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
  return allocate(pointer, size, cudaMemoryTypeDevice);
}

cudaError_t cudaMallocAsync(void **pointer, size_t size, cudaStream_t stream) {
  return cudaMalloc(pointer, size);
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
  sim_counts[HOST_ALLOCS]++;
  return allocate(pointer, size, cudaMemoryTypeHost);
}

cudaError_t cudaMallocHost(void **pointer, size_t size) {
  return cudaHostAlloc(pointer, size, 0);
}

cudaError_t cudaFree(void *pointer) {
  int i = sim_block_of(pointer);
  if (pointer && i >= 0) {
    size_t size = blocks[i].size;
    blocks[i].size = 0;  // first, since another thread may be given the same address
    munmap(pointer, size);
  }
  return 0;
}

cudaError_t cudaFreeAsync(void *pointer, cudaStream_t stream) {
  return cudaFree(pointer);
}

cudaError_t cudaFreeHost(void *pointer) {
  return cudaFree(pointer);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
  int i = sim_block_of(pointer);
  memset(attributes, 0, sizeof *attributes);
  if (i >= 0) {
    attributes->type = blocks[i].kind;
    attributes->device = blocks[i].device;
    attributes->devicePointer = (void *)pointer;
  }
  return 0;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *available = *total = 80L << 30;
  return 0;
}

// Small copies carry counts and flags that steer the host, so even a dry run makes them.
// A capture only records.
static int is_written(size_t size, cudaStream_t stream) {
  return (!sim_dry || size < 4096) && !sim_is_capturing(stream);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  sim_counts[COPIES]++;
  if (kind == cudaMemcpyHostToDevice && sim_block_of(from) < 0)
    sim_counts[PAGEABLE]++;
  if (is_written(size, stream))
    memmove(to, from, size);
  return 0;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  sim_counts[SYNCS]++;
  return cudaMemcpyAsync(to, from, size, kind, 0);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  sim_counts[LAUNCHES]++;
  if (is_written(size, stream))
    memset(to, value, size);
  return 0;
}
