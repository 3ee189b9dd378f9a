/* Stands in for the driver's libcuda, and for cuDNN at the version in CUDNN. */
#include <stdlib.h>
#include <string.h>

int cuInit(unsigned flags) { return 0; }

int cuDeviceGetCount(int *count) {
    *count = 0;
    for (const char *at = getenv("CUDA_VISIBLE_DEVICES"); at && *at; at = strchr(at + 1, ',')) ++*count;
    return 0;
}

int cuDeviceGet(int *device, int index) { return *device = index, 0; }

int cuDeviceGetName(char *name, int size, int device) { return strncpy(name, "Stand-in", size), 0; }

size_t cudnnGetVersion(void) { return atoi(getenv("CUDNN")); }
