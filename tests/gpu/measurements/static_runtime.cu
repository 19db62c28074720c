// A program with NVIDIA's static runtime, which finds the driver's functions through cuGetProcAddress. Prints JSON.
#include <cstdio>
#include <vector>

constexpr size_t MiB = 1 << 20, BLOCK = 32 * MiB;

__global__ void add_one(int *value) { ++*value; }

// Returns the MiB that it gets before it is refused, and frees them.
template <typename Allocate> static size_t fill(Allocate allocate) {
    std::vector<void *> blocks;
    for (void *block; blocks.size() < 32 && allocate(&block) == cudaSuccess;) blocks.push_back(block);
    cudaGetLastError();
    for (void *block : blocks) cudaFree(block);
    cudaDeviceSynchronize();
    return blocks.size() * BLOCK / MiB;
}

static int replay_graph_twice() {
    int *value, result = 0;
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaStreamCreate(&stream);
    cudaMalloc(&value, sizeof *value);
    cudaMemset(value, 0, sizeof *value);
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    void *scratch;
    cudaMallocAsync(&scratch, MiB, stream);
    add_one<<<1, 1, 0, stream>>>(value);
    cudaFreeAsync(scratch, stream);
    if (cudaStreamEndCapture(stream, &graph) || cudaGraphInstantiateWithFlags(&executable, graph, 0)) return -1;
    for (int replay = 0; replay < 2; replay++) cudaGraphLaunch(executable, stream);
    cudaMemcpy(&result, value, sizeof result, cudaMemcpyDeviceToHost);
    return result;
}

int main() {
    size_t free_bytes = 0, total = 0;
    cudaDeviceProp properties = {};
    cudaMemGetInfo(&free_bytes, &total);
    cudaGetDeviceProperties(&properties, 0);
    printf("{\"total\": %zu, \"totalGlobalMem\": %zu", total / MiB, properties.totalGlobalMem / MiB);
    printf(", \"cudaMalloc\": %zu", fill([](void **block) { return cudaMalloc(block, BLOCK); }));
    printf(", \"cudaMallocAsync\": %zu", fill([](void **block) { return cudaMallocAsync(block, BLOCK, 0); }));
    printf(", \"graph\": %d", replay_graph_twice());
    void *lost;
    cudaMalloc(&lost, 4 * BLOCK);
    cudaDeviceReset();
    printf(", \"after a reset\": %zu}\n", fill([](void **block) { return cudaMalloc(block, BLOCK); }));
}
