/* Stands in for libnvidia-ml under the real pynvml.
 *
 * NVML_ERROR is the code with which it fails to start. NVML_CARDS lists the cards as
 * NAME:CAPABILITY, such as "A100:80,P400:61". A third field gives the slices of a card in MIG mode.
 * A card written as a number fails with that code.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, SLICE = 100 };
static struct { char name[64]; int capability, slices, error; } cards[16];
static int count;

/* A handle is 1 more than its card's index, and 100 more again for each slice. */
#define INDEX(handle) ((int)(handle % SLICE - 1))

int nvmlInitWithFlags(unsigned flags) {
    char *list = strdup(getenv("NVML_CARDS"));
    for (char *card = strtok(list, ","); card; card = strtok(NULL, ","), count++) {
        cards[count].error = atoi(card), cards[count].slices = -1;
        sscanf(card, "%63[^:]:%d:%d", cards[count].name, &cards[count].capability, &cards[count].slices);
    }
    return getenv("NVML_ERROR") ? atoi(getenv("NVML_ERROR")) : 0;
}
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    return strcpy(text, getenv("NVML_DRIVER") ? getenv("NVML_DRIVER") : "550.54.15"), 0;
}
int nvmlDeviceGetCount_v2(unsigned *result) { return *result = count, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    return *handle = index + 1, cards[index].error;
}
int nvmlDeviceGetName(long handle, char *text, unsigned size) {
    return sprintf(text, handle > SLICE ? "%s MIG" : "%s", cards[INDEX(handle)].name), 0;
}
int nvmlDeviceGetUUID(long handle, char *text, unsigned size) {
    return sprintf(text, handle > SLICE ? "MIG-%d-%ld" : "GPU-%d", INDEX(handle), handle / SLICE), 0;
}
int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
    int capability = cards[INDEX(handle)].capability;
    return *major = capability / 10, *minor = capability % 10, 0;
}
int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending) {
    return *current = *pending = 1, cards[INDEX(handle)].slices < 0 ? NOT_SUPPORTED : 0;
}
int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *result) { return *result = 7, 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(long handle, int index, long *slice) {
    return *slice = handle + SLICE * (index + 1), index < cards[INDEX(handle)].slices ? 0 : NOT_FOUND;
}
