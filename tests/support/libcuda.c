/* A libcuda.so.1 with no GPU behind it: enough for Triton's launcher. It keeps the last launch for tests to read. */
#include <stdint.h>
#include <string.h>

typedef struct { unsigned grid[3], block[3], shared; void *stream; } Config; /* how CUlaunchConfig begins */

Config last;
void *last_function;
uint64_t last_arguments[64];
unsigned char argument_bytes[64]; /* set by a test: the size of each argument to keep, ending with 0 */
long launches, loads;
int failure; /* set by a test: what a launch returns */

int cuLaunchKernelEx(const Config *config, void *function, void **arguments, void **extra) {
    last = *config, last_function = function, launches++;
    for (int i = 0; argument_bytes[i]; i++) {
        last_arguments[i] = 0;
        memcpy(&last_arguments[i], arguments[i], argument_bytes[i]);
    }
    return failure;
}

/* A map begins with its address, so a test reads that as the argument. Its other fields are kept for the last one. */
uint64_t last_map[16]; /* the rank, then the size, stride in bytes and block of each axis, innermost first */

int cuTensorMapEncodeTiled(uint64_t *map, int type, uint32_t rank, uint64_t address, const uint64_t *sizes,
                           const uint64_t *strides, const uint32_t *block) {
    memset(map, 0, 128);
    map[0] = address, last_map[0] = rank;
    for (uint32_t i = 0; i < rank; i++) {
        uint64_t stride = i ? strides[i - 1] : 0;
        if (address % 16 || stride % 16 || !sizes[i] || block[i] > 256) return 1;
        last_map[3 * i + 1] = sizes[i], last_map[3 * i + 2] = stride, last_map[3 * i + 3] = block[i];
    }
    return 0;
}

int cuGetErrorString(int code, const char **text) { *text = "an illegal memory access was encountered"; return 0; }
int cuCtxGetCurrent(void **context) { *context = (void *)1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuModuleLoadData(void **module, const void *image) { *module = (void *)++loads; return 0; }
int cuModuleGetFunction(void **function, void *module, const char *name) { *function = module; return 0; }
int cuPointerGetAttribute(uint64_t *out, int attribute, uint64_t pointer) { *out = pointer; return 0; }
int cuFuncGetAttribute(int *out, int attribute, void *function) { *out = attribute == 0 ? 1024 : 0; return 0; }
int cuDeviceGetAttribute(int *out, int attribute, int device) { *out = attribute == 97 ? 232448 : 1; return 0; }

#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuDriverGetVersion) SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuStreamIsCapturing)
