/* Two GPUs behind NVML's C interface. The second works while the file $FAKE_BUSY exists.
 * $FAKE_PIDS lists its processes, $FAKE_REASONS slows its clocks, and $FAKE_OLD takes GPM away.
 * $FAKE_MIXED makes the first a slower card, $FAKE_MIG divides the second into two instances, and
 * $FAKE_MEMORY_ERROR is what a whole card answers when it is asked for its memory. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { FIRST_INSTANCE = 10 };
typedef unsigned long long u64;
typedef struct { long gpu; double at; } Sample;
typedef struct { unsigned id; int status; double value; char *info[3]; } Metric;
typedef struct { unsigned version, count; Sample *first, *second; Metric metrics[]; } Query;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned pid; u64 at; unsigned sm, memory, encoder, decoder; } Use;

static const char *setting(const char *name) { return getenv(name) ? getenv(name) : ""; }
static int busy(long gpu) { return gpu == 2 && access(setting("FAKE_BUSY"), F_OK) == 0; }
static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}
static unsigned pids(long gpu, unsigned *p) {
    int found = gpu == 2 ? sscanf(setting("FAKE_PIDS"), "%u %u %u", p, p + 1, p + 2) : 0;
    return found > 0 ? found : 0;
}

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "580.0"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index + 1; return OK; }
int nvmlDeviceGetName(long gpu, char *text, unsigned size) {
    strcpy(text, gpu == 1 && getenv("FAKE_MIXED") ? "NVIDIA L4" : "NVIDIA H100 80GB HBM3");
    if (gpu >= FIRST_INSTANCE) strcat(text, " MIG 1g.10gb");
    return OK;
}
int nvmlDeviceGetUUID(long gpu, char *text, unsigned size) {
    sprintf(text, "%s-%ld000", gpu >= FIRST_INSTANCE ? "MIG" : "GPU", gpu);
    return OK;
}
int nvmlDeviceGetMemoryInfo(long gpu, u64 *bytes) {
    bytes[0] = 80e9, bytes[1] = 50e9, bytes[2] = 30e9;
    if (gpu >= FIRST_INSTANCE) bytes[0] = 10e9, bytes[1] = 9e9, bytes[2] = 1e9;
    return gpu >= FIRST_INSTANCE ? OK : atoi(setting("FAKE_MEMORY_ERROR"));
}
int nvmlDeviceGetMaxMigDeviceCount(long gpu, unsigned *count) { *count = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(long gpu, unsigned slot, long *instance) {
    *instance = FIRST_INSTANCE + slot;
    return gpu == 2 && getenv("FAKE_MIG") && (slot == 0 || slot == 2) ? OK : NOT_FOUND;
}
int nvmlDeviceGetUtilizationRates(long gpu, unsigned *rates) { *rates = 90 * busy(gpu); return OK; }
int nvmlDeviceGetPowerUsage(long gpu, unsigned *mw) { *mw = 500000; return OK; }
int nvmlDeviceGetClockInfo(long gpu, unsigned kind, unsigned *mhz) { *mhz = 1980; return OK; }
int nvmlDeviceGetTotalEnergyConsumption(long gpu, u64 *mj) {
    *mj = now() * 500000;
    return getenv("FAKE_OLD") ? NOT_SUPPORTED : OK;
}
int nvmlDeviceGetCurrentClocksEventReasons(long gpu, u64 *mask) {
    *mask = atoi(setting("FAKE_REASONS"));
    return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(long gpu, unsigned *count, Process *list) {
    unsigned ids[3];
    if ((*count = pids(gpu, ids)) && !list) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) list[i].pid = ids[i];
    return OK;
}
int nvmlDeviceGetProcessUtilization(long gpu, Use *list, unsigned *count, u64 since) {
    unsigned ids[3];
    *count = pids(gpu, ids);
    if (!list) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) list[i].pid = ids[i], list[i].sm = 40;
    return OK;
}
int nvmlGpmQueryDeviceSupport(long gpu, unsigned *support) {
    support[1] = !getenv("FAKE_OLD");
    return support[0] == 1 ? OK : INVALID_ARGUMENT;
}
int nvmlGpmSampleAlloc(Sample **sample) { *sample = calloc(1, sizeof(Sample)); return OK; }
int nvmlGpmSampleFree(Sample *sample) { free(sample); return OK; }
int nvmlGpmSampleGet(long gpu, Sample *sample) { *sample = (Sample){gpu, now()}; return OK; }
int nvmlGpmMetricsGet(Query *query) {
    static const double percent[] = {[1] = 90, [2] = 80, [5] = 10, [10] = 60};
    if (query->version != 1 || query->second->at - query->first->at < 0.1) return INVALID_ARGUMENT;
    for (unsigned i = 0; i < query->count; i++)
        query->metrics[i].value = percent[query->metrics[i].id] * busy(query->second->gpu);
    return OK;
}
