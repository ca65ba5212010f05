/* A stand-in for libnvidia-ml.so.1, compiled against NVIDIA's own header.
 *
 * Every call looks its answer up in the "name number" lines of the file named by
 * NVML_STAND_IN_STATE, so a test can change the GPU while the agent runs. GPM samples hold their
 * time, so a pair that is swapped, unset or under 100 ms apart is refused. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define MAX_PROCESSES 4

struct nvmlGpmSample_st { double seconds; };

static double lookup(const char *format, long number, double fallback) {
    char wanted[64], name[64];
    double value;
    snprintf(wanted, sizeof wanted, format, number);
    FILE *file = fopen(getenv("NVML_STAND_IN_STATE"), "r");
    while (file && fscanf(file, "%63s %lf", name, &value) == 2)
        if (!strcmp(name, wanted)) fallback = value;
    if (file) fclose(file);
    return fallback;
}

#define GET(name, fallback) lookup(name, 0, fallback)
#define FAIL_IF_TOLD(name) do { int code = GET(name, 0); if (code) return code; } while (0)

static long index_of(nvmlDevice_t device) { return (intptr_t)device - 1; }

nvmlReturn_t nvmlInitWithFlags(unsigned int flags) { return GET("init_error", 0); }
nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned int *count) {
    *count = GET("gpus", 1);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned int index, nvmlDevice_t *device) {
    *device = (nvmlDevice_t)(intptr_t)(index + 1);
    return lookup("gpu%ld_error", index, 0);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned int length) {
    snprintf(uuid, length, "GPU-%08lx-0000-0000-0000-000000000000", 0xa0 + index_of(device));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned int length) {
    snprintf(name, length, "NVIDIA H100 80GB HBM3");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned int *current, unsigned int *pending) {
    *current = *pending = GET("mig", 0);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned int *mhz) {
    *mhz = type == NVML_CLOCK_SM ? GET("sm_clock_mhz", 1980) : 2619;
    return NVML_SUCCESS;
}

#ifdef OLD_DRIVER
#define CLOCK_REASONS nvmlDeviceGetCurrentClocksThrottleReasons
#else
#define CLOCK_REASONS nvmlDeviceGetCurrentClocksEventReasons
#endif
nvmlReturn_t CLOCK_REASONS(nvmlDevice_t device, unsigned long long *reasons) {
    *reasons = GET("clock_reasons", 0);
    return NVML_SUCCESS;
}

#ifndef OLD_DRIVER
nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *sample) {
    *sample = calloc(1, sizeof **sample);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) {
    free(sample);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t sample) {
    struct timespec now;
    FAIL_IF_TOLD("gpm_error");
    clock_gettime(CLOCK_MONOTONIC, &now);
    sample->seconds = now.tv_sec + now.tv_nsec / 1e9;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
    static const struct { unsigned int id; const char *name; } known[] = {
        {NVML_GPM_METRIC_SM_UTIL, "sm_percent"},
        {NVML_GPM_METRIC_SM_OCCUPANCY, "occupancy_percent"},
        {NVML_GPM_METRIC_ANY_TENSOR_UTIL, "tensor_percent"},
        {NVML_GPM_METRIC_DRAM_BW_UTIL, "dram_percent"},
        {NVML_GPM_METRIC_PCIE_TX_PER_SEC, "pcie_tx_mib"},
        {NVML_GPM_METRIC_PCIE_RX_PER_SEC, "pcie_rx_mib"},
        {NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC, "nvlink_rx_mib"},
        {NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC, "nvlink_tx_mib"},
    };
    if (request->version != NVML_GPM_METRICS_GET_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    if (!request->sample1->seconds || request->sample2->seconds - request->sample1->seconds <= 0.1)
        return NVML_ERROR_INVALID_ARGUMENT;
    for (unsigned int slot = 0; slot < request->numMetrics; slot++)
        for (size_t at = 0; at < sizeof known / sizeof *known; at++) {
            nvmlGpmMetric_t *metric = &request->metrics[slot];
            if (metric->metricId != known[at].id) continue;
            double value = GET(known[at].name, -1);
            if (value == -2) continue; /* The driver leaves the slot alone. */
            metric->nvmlReturn = value == -1 ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
            metric->value = value == -1 ? 0 : value;
        }
    return NVML_SUCCESS;
}
#endif

/* The numbers of the processes on a device; with `active`, only of those that ran. */
static unsigned int processes_on(nvmlDevice_t device, int active, long *found) {
    unsigned int count = 0;
    for (long n = 0; n < MAX_PROCESSES; n++)
        if (lookup("pid%ld", n, 0) && lookup("pid%ld_gpu", n, 0) == index_of(device)
            && (!active || lookup("pid%ld_sm_percent", n, 0)))
            found[count++] = n;
    return count;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(
    nvmlDevice_t device, unsigned int *count, nvmlProcessInfo_t *infos) {
    long found[MAX_PROCESSES];
    FAIL_IF_TOLD("processes_error");
    unsigned int room = infos ? *count : 0;
    if ((*count = processes_on(device, 0, found)) > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned int at = 0; at < *count; at++) {
        double bytes = lookup("pid%ld_bytes", found[at], -1);
        infos[at].pid = lookup("pid%ld", found[at], 0);
        infos[at].usedGpuMemory = bytes < 0 ? (unsigned long long)NVML_VALUE_NOT_AVAILABLE : (unsigned long long)bytes;
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(
    nvmlDevice_t device, nvmlProcessUtilizationSample_t *samples, unsigned int *count, unsigned long long since) {
    long found[MAX_PROCESSES];
    FAIL_IF_TOLD("activity_error");
    unsigned int room = samples ? *count : 0;
    if (!(*count = processes_on(device, 1, found))) return GET("nobody_ran_code", NVML_ERROR_NOT_FOUND);
    if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned int at = 0; at < *count; at++) {
        samples[at].pid = lookup("pid%ld", found[at], 0);
        samples[at].timeStamp = since + 1;
        samples[at].smUtil = lookup("pid%ld_sm_percent", found[at], 0);
    }
    return NVML_SUCCESS;
}
