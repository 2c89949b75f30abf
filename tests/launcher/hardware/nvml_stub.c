/* A stand-in for libnvidia-ml. Handle 1 is a card with unified memory, 2 a card with MIG on, and 3 its one slice. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6 };

int nvmlInitWithFlags(unsigned flags) { return getenv("STUB_INIT_STATUS") ? atoi(getenv("STUB_INIT_STATUS")) : OK; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "610.57.04"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return OK; }
int nvmlDeviceGetNumGpuCores(long handle, unsigned *cores) { *cores = 1280; return OK; }
int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *count) { *count = 7; return OK; }
int nvmlDeviceGetAttributes_v2(long handle, unsigned *attributes) { attributes[0] = 16; return OK; }

int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) { *handle = atol(uuid + strlen("GPU-")); return OK; }
int nvmlDeviceGetUtilizationRates(long handle, unsigned *rates) { rates[0] = 40 * handle; return OK; }

int nvmlDeviceGetName(long handle, char *text, unsigned size) {
    const char *names[] = {"NVIDIA Z9", "NVIDIA H100 80GB HBM3", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"};
    strcpy(text, names[handle - 1]);
    return OK;
}

int nvmlDeviceGetUUID(long handle, char *text, unsigned size) {
    sprintf(text, "%s-%ld", handle == 3 ? "MIG" : "GPU", handle);
    return OK;
}

int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
    *major = handle == 1 ? 12 : 9;
    *minor = handle == 1;
    return OK;
}

int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return handle == 1 ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(long handle, unsigned index, long *slice) {
    *slice = 3;
    return index == 2 ? OK : NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo(long handle, unsigned long long *memory) {
    memory[0] = 9856ULL << 20;
    return handle == 1 ? NOT_SUPPORTED : handle == 2 ? NO_PERMISSION : OK;
}
