// The driver. Work is held back until the host waits for some, so a missing wait gives wrong
// numbers. Allocations are full of NaN, and end near a page that cannot be touched.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "emulator.h"

using Work = std::function<void()>;
using Graph = std::deque<Work>;

struct Stream {
  Graph* capture = nullptr;
  void* last_node = nullptr;
};

struct Event {
  Graph* capture = nullptr;
};

struct Function {
  void (*start)(const void*);
  size_t argument_bytes;
};

struct Launch {
  unsigned grid[3], block[3], shared;
};

namespace {

constexpr size_t MEMORY = 1 << 30, PAGE = 4096, MOST_HELD = 4096;
constexpr int INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201;

std::recursive_mutex mutex;
Graph held;
std::vector<Stream*> capturing;
std::map<char*, std::pair<char*, size_t>> mappings;
size_t allocated;
thread_local int contexts;

int drain() {
  std::lock_guard lock(mutex);
  for (; !held.empty(); held.pop_front()) held.front()();
  return 0;
}

Work kernel(const Function* function, Launch launch, void** arguments) {
  std::vector<uint64_t> words((uint64_t*)*arguments,
                              (uint64_t*)*arguments + function->argument_bytes / 8);
  return [=] {
    run_grid(launch.grid[0], launch.grid[1], launch.block[0],
             [&] { function->start(words.data()); });
  };
}

}  // namespace

int enqueue(Stream* stream, Work work) {
  if (contexts == 0) return INVALID_CONTEXT;
  std::lock_guard lock(mutex);
  if (!stream || !stream->capture)
    return held.push_back(work), held.size() > MOST_HELD ? drain() : 0;
  stream->capture->push_back(work);
  stream->last_node = (void*)stream->capture->size();
  return 0;
}

API cuInit() { return dlopen("libcuda.so", RTLD_NOW | RTLD_GLOBAL) ? 0 : INVALID_VALUE; }
API cuDriverGetVersion(int* version) { return *version = 13000, 0; }
API cuDeviceGetCount(int* count) { return *count = 1, 0; }
API cuDeviceGet(int* device) { return *device = 0; }
API cuDeviceGetName(char* name) { return strcpy(name, "emulator"), 0; }
API cuDeviceTotalMem_v2(size_t* bytes) { return *bytes = MEMORY, 0; }
API cuDeviceGetAttribute(int* value, int attribute) { return *value = attribute == 75 ? 9 : 0, 0; }
API cuDevicePrimaryCtxRetain(void** context) { return *context = &mutex, 0; }
API cuDevicePrimaryCtxRelease_v2() { return 0; }
API cuCtxPushCurrent_v2() { return contexts++, 0; }
API cuCtxPopCurrent_v2(void** context) { return contexts--, *context = &mutex, 0; }

API cuStreamCreate(Stream** stream) { return *stream = new Stream, 0; }
API cuStreamDestroy_v2(Stream* stream) { return delete stream, 0; }
API cuStreamSynchronize() { return drain(); }
API cuEventCreate(Event** event) { return *event = new Event, 0; }
API cuEventDestroy_v2(Event* event) { return delete event, 0; }
API cuEventRecord(Event* event, Stream* stream) {
  return event->capture = stream ? stream->capture : nullptr, 0;
}
API cuEventSynchronize() { return drain(); }
API cuEventElapsedTime_v2(float* milliseconds) { return *milliseconds = 0.001, 0; }

API cuStreamWaitEvent(Stream* stream, Event* event) {
  std::lock_guard lock(mutex);
  if (event->capture) stream->capture = event->capture, capturing.push_back(stream);
  return 0;
}

API cuMemHostAlloc(void** memory, size_t bytes) { return *memory = malloc(bytes), 0; }
API cuMemFreeHost(void* memory) { return drain(), free(memory), 0; }
API cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return enqueue(stream, [=] { memcpy(to, from, bytes); });
}
API cuMemcpyDtoHAsync_v2(void*, const void*, size_t, Stream*)
    __attribute__((alias("cuMemcpyHtoDAsync_v2")));
API cuMemcpyDtoDAsync_v2(void*, const void*, size_t, Stream*)
    __attribute__((alias("cuMemcpyHtoDAsync_v2")));

API cuMemAllocAsync(char** memory, size_t bytes) {
  std::lock_guard lock(mutex);
  size_t used = (bytes + 15) / 16 * 16, length = (used + PAGE - 1) / PAGE * PAGE;
  if (length > MEMORY - allocated) return OUT_OF_MEMORY;
  char* base = (char*)mmap(nullptr, length + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(base, length, PROT_READ | PROT_WRITE);
  memset(base, 0xff, length);
  allocated += length;
  mappings[*memory = base + length - used] = {base, length};
  return 0;
}

API cuMemFreeAsync(char* memory, Stream* stream) {
  std::lock_guard lock(mutex);
  auto [base, length] = mappings.extract(memory).mapped();
  allocated -= length;
  return enqueue(stream, [=] { munmap(base, length + PAGE); });
}

// The file stays open, so that no other module gets its name.
API cuModuleLoadData(void** module, const uint64_t* image) {
  int file = memfd_create("kernel", MFD_CLOEXEC);
  if (write(file, image + 1, *image) < 0) return INVALID_VALUE;
  *module = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  return *module ? 0 : INVALID_VALUE;
}

API cuModuleUnload() { return 0; }
API cuModuleGetFunction(Function** function, void* module) {
  *function = new Function{(void (*)(const void*))dlsym(module, "start"),
                           *(size_t*)dlsym(module, "argument_bytes")};
  return 0;
}

struct Configuration {
  Launch launch;
  Stream* stream;
};

API cuLaunchKernelEx(const Configuration* configuration, Function* function, void** arguments) {
  Launch launch = configuration->launch;
  if (launch.grid[0] == 0 || launch.grid[1] == 0 || launch.block[0] - 1 >= 1024)
    return INVALID_VALUE;
  return enqueue(configuration->stream, kernel(function, launch, arguments));
}

API cuStreamBeginCapture_v2(Stream* stream) {
  std::lock_guard lock(mutex);
  return stream->capture = new Graph, capturing.push_back(stream), 0;
}

API cuStreamGetCaptureInfo_v3(Stream* stream, int*, void*, void*, void*** nodes, void*,
                              size_t* count) {
  return *nodes = &stream->last_node, *count = 1, 0;
}

API cuStreamEndCapture(Stream* stream, Graph** graph) {
  std::lock_guard lock(mutex);
  *graph = stream->capture;
  for (Stream* member : capturing)
    member->capture = member->capture == *graph ? nullptr : member->capture;
  std::erase_if(capturing, [](Stream* member) { return !member->capture; });
  return 0;
}

API cuGraphInstantiateWithFlags(Graph** executable, Graph* graph) {
  return *executable = new Graph(*graph), 0;
}
API cuGraphDestroy(Graph* graph) { return delete graph, 0; }
API cuGraphExecDestroy(Graph* graph) { return delete graph, 0; }
API cuGraphLaunch(Graph* graph, Stream* stream) {
  return enqueue(stream, [nodes = *graph] {
    for (const Work& node : nodes) node();
  });
}

struct Parameters {
  Function* function;
  Launch launch;
  void** arguments;
};

API cuGraphExecKernelNodeSetParams_v2(Graph* graph, size_t node, const Parameters* parameters) {
  return graph->at(node - 1) =
             kernel(parameters->function, parameters->launch, parameters->arguments),
                          0;
}
