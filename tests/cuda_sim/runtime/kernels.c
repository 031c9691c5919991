// Kernel launches: counted, and refused where a GPU would refuse them.
#include "sim.h"

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024,
      .ptxVersion = 90,
      .binaryVersion = 90,
      .numRegs = 32,
  };
  return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *kernel, int threads,
                                                                   size_t shared, unsigned flags) {
  *count = 2;
  return 0;
}

// A library may swallow the error, so it is also noted in the file that CUDA_SIM_REFUSALS names.
static cudaError_t refuse(dim3 grid, dim3 block, size_t shared) {
  const char *path = getenv("CUDA_SIM_REFUSALS");
  FILE *note = path ? fopen(path, "a") : NULL;
  fprintf(note ? note : stderr, "cuda-sim: BAD LAUNCH, grid %u x %u x %u, block %u x %u x %u, %zu bytes shared\n",
          grid.x, grid.y, grid.z, block.x, block.y, block.z, shared);
  if (note)
    fclose(note);
  return sim_fail(cudaErrorInvalidConfiguration);
}

cudaError_t sim_launch(dim3 grid, dim3 block, size_t shared) {
  sim_counts[LAUNCHES]++;
  size_t threads = (size_t)block.x * block.y * block.z;
  int is_empty = !grid.x || !grid.y || !grid.z || !threads;
  int is_too_large = grid.x > 2147483647 || grid.y > 65535 || grid.z > 65535 || threads > 1024 || block.z > 64;
  return is_empty || is_too_large || shared > 232448 ? refuse(grid, block, shared) : 0;
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                             cudaStream_t stream) {
  return sim_launch(grid, block, shared);
}

cudaError_t __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                               cudaStream_t stream) {
  return sim_launch(grid, block, shared);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
  return sim_launch(config->gridDim, config->blockDim, config->dynamicSmemBytes);
}

// nvcc turns <<<grid, block>>> into a push, a pop and a launch.
static __thread dim3 pushed_grid, pushed_block;
static __thread size_t pushed_shared;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
  pushed_grid = grid;
  pushed_block = block;
  pushed_shared = shared;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  *grid = pushed_grid;
  *block = pushed_block;
  *shared = pushed_shared;
  *stream = NULL;
  return 0;
}
