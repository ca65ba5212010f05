/* A stand-in for libnvidia-ml.so.1, compiled against NVIDIA's own header.
 *
 * Its state is the "name number" lines of the file that NVML_STAND_IN_STATE names, which is read again
 * whenever it changes. Each get("name", default) below is one such setting. "NAME_error" makes a call
 * return that NVML error code, and "NAME_per_second" is the rate at which a counter rises.
 *
 * A GPM sample holds its time and its device, so a pair that is swapped, mixed or too close is rejected.
 * -DOLD_DRIVER leaves out the functions that old drivers lack. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define MAX_PROCESSES 16
#define MAX_LINES 256
#define MIG_BASE 100 /* The handle of MIG slot n is that of device MIG_BASE + n. All are on GPU 0. */

struct nvmlGpmSample_st { double seconds; long owner; };
static struct { char name[48]; double value; } state[MAX_LINES];
static int lines, live_samples, xids_sent;
static double loaded_at, checked_at;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* Reads the state file again if it has changed. It is checked at most every 5 ms. */
static void reload_state(void) {
    static struct stat seen;
    struct stat current;
    const char *path = getenv("NVML_STAND_IN_STATE");
    if (now() - checked_at < 0.005) return;
    checked_at = now();
    if (stat(path, &current) || (current.st_ino == seen.st_ino && current.st_mtim.tv_nsec == seen.st_mtim.tv_nsec))
        return;
    FILE *file = fopen(path, "r");
    for (lines = 0; lines < MAX_LINES && fscanf(file, "%47s %lf", state[lines].name, &state[lines].value) == 2;) lines++;
    fclose(file);
    seen = current;
}

/* Returns a setting from the state file. */
static double get(const char *name, double fallback) {
    reload_state();
    for (int i = 0; i < lines; i++)
        if (state[i].name[0] == name[0] && !strcmp(state[i].name, name)) return state[i].value;
    return fallback;
}

/* Returns a numbered setting, such as "pid3" for the format "pid%ld". */
static double get_numbered(const char *format, long number, double fallback) {
    char name[48];
    snprintf(name, sizeof name, format, number);
    return get(name, fallback);
}

static long index_of(nvmlDevice_t device) { return (intptr_t)device - 1; }
static nvmlDevice_t device_at(long index) { return (nvmlDevice_t)(intptr_t)(index + 1); }
/* Returns a counter that rises at the rate in the named setting. */
static double read_counter(const char *rate) { return get("totals_start", 9) + get(rate, 0) * (now() - loaded_at); }

/* Returns the error code for a call on this device, if any. It takes "call_ms", and blocks while the GPU is
 * set to hang. */
static int find_error(nvmlDevice_t device, const char *error) {
    while (get("hang_on_gpu", -1) == index_of(device) || get("driver_is_locked", 0)) usleep(20000);
    if (get("call_ms", 0)) usleep(get("call_ms", 0) * 1000);
    return get("lost_gpu", -1) == index_of(device) ? NVML_ERROR_GPU_IS_LOST : get("every_error", get(error, 0));
}

#define CHECK(name) do { int code = find_error(device, name "_error"); if (code) return code; } while (0)
/* Defines an NVML function that returns one value. */
#define READING(function, type, name, value) \
    nvmlReturn_t function(nvmlDevice_t device, type *out) { CHECK(name); *out = value; return NVML_SUCCESS; }

nvmlReturn_t nvmlInitWithFlags(unsigned int flags) {
    loaded_at = now();
    return get("init_error", 0);
}

nvmlReturn_t nvmlShutdown(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s.shutdown", getenv("NVML_STAND_IN_STATE"));
    FILE *file = fopen(path, "w");
    if (file) fprintf(file, "%d samples left", live_samples), fclose(file);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned int length) {
    snprintf(version, length, "%.2f.01", get("driver", 590.48));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned int *count) {
    *count = get("gpus", 1);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned int index, nvmlDevice_t *device) {
    *device = device_at(index);
    return get("lost_gpu", -1) == index ? NVML_ERROR_GPU_IS_LOST : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned int length) {
    if (index_of(device) < MIG_BASE) snprintf(uuid, length, "GPU-%08lx-0000-0000-0000-000000000000", 0xa0 + index_of(device));
    else snprintf(uuid, length, "MIG-%ld-%.0f", index_of(device) - MIG_BASE, get("mig_generation", 0));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned int length) {
    snprintf(name, length, "NVIDIA H100 80GB HBM3");
    return NVML_SUCCESS;
}

READING(nvmlDeviceGetPowerUsage, unsigned int, "power", get("milliwatts", 315500))
READING(nvmlDeviceGetTotalEnergyConsumption, unsigned long long, "energy", read_counter("millijoules_per_second"))
READING(nvmlDeviceGetPcieReplayCounter, unsigned int, "replays", read_counter("replays_per_second"))
READING(nvmlDeviceGetMemoryBusWidth, unsigned int, "bus", get("bus_bits", 5120))
READING(nvmlDeviceGetCurrPcieLinkGeneration, unsigned int, "link", get("link_generation", 5))
READING(nvmlDeviceGetCurrPcieLinkWidth, unsigned int, "link", get("link_width", 16))
READING(nvmlDeviceGetMaxPcieLinkGeneration, unsigned int, "link", 5)
READING(nvmlDeviceGetMaxPcieLinkWidth, unsigned int, "link", 16)
READING(nvmlDeviceGetMaxMigDeviceCount, unsigned int, "mig_count", 7)
READING(nvmlDeviceGetGpuInstanceId, unsigned int, "instance", get_numbered("slot%ld_instance", index_of(device) - MIG_BASE, 0))
READING(nvmlDeviceGetUtilizationRates, nvmlUtilization_t, "utilization",
        ((nvmlUtilization_t){get("busy_percent", 70), get("memory_busy_percent", 19)}))

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned int *mhz) {
    CHECK("clock");
    *mhz = type == NVML_CLOCK_SM ? get("sm_clock_mhz", 1980) : 2619;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned int *mhz) {
    *mhz = type == NVML_CLOCK_MEM ? get("memory_clock_mhz", 2619) : 1980;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    CHECK("memory");
    memory->used = get("memory_bytes", 1ULL << 36);
    return memory->version == nvmlMemory_v2 ? NVML_SUCCESS : NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(
    nvmlDevice_t device, nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter, unsigned long long *count) {
    CHECK("ecc");
    *count = read_counter(type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? "corrected_per_second" : "uncorrected_per_second");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPcieThroughput(nvmlDevice_t device, nvmlPcieUtilCounter_t counter, unsigned int *kilobytes) {
    usleep(20000);
    *kilobytes = counter == NVML_PCIE_UTIL_RX_BYTES ? 29000 : 12000;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *fields) {
    CHECK("fields");
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        char rate[48];
        int is_nvlink = field->fieldId == NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX || field->fieldId == NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX;
        snprintf(rate, sizeof rate, "field%u_per_second", field->fieldId);
        field->nvmlReturn = get_numbered("field%ld_error", field->fieldId, 0);
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
        field->value.ullVal = read_counter(rate) / (is_nvlink && field->scopeId != 0xFFFFFFFF ? 18 : 1);
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t first, nvmlDevice_t second, nvmlGpuTopologyLevel_t *level) {
    *level = index_of(first) / 2 == index_of(second) / 2 ? NVML_TOPOLOGY_MULTIPLE : NVML_TOPOLOGY_HOSTBRIDGE;
    return get("topology_error", 0);
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned int *current, unsigned int *pending) {
    *current = *pending = get("mig", 0) && index_of(device) == 0;
    return get("mig_mode_error", 0);
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned int slot, nvmlDevice_t *instance) {
    *instance = device_at(MIG_BASE + slot);
    return get_numbered("slot%ld_instance", slot, 0) ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    *set = (nvmlEventSet_t)(intptr_t)1;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) { return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
    return types == nvmlEventTypeXidCriticalError ? get("events_error", 0) : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned int timeout_ms) {
    if (get("wait_error", 0)) return get("wait_error", 0);
    if (!(event->eventData = get_numbered("xid%ld", xids_sent, 0))) return NVML_ERROR_TIMEOUT;
    event->device = device_at(get("xid_gpu", 0));
    xids_sent++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned int *celsius) {
    *celsius = get("celsius", 55);
    return NVML_SUCCESS;
}

#ifdef OLD_DRIVER
READING(nvmlDeviceGetCurrentClocksThrottleReasons, unsigned long long, "reasons", get("clock_reasons", 0))
#else
READING(nvmlDeviceGetCurrentClocksEventReasons, unsigned long long, "reasons", get("clock_reasons", 0))

nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t *temperature) {
    temperature->temperature = get("celsius", 55);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *sample) {
    *sample = calloc(1, sizeof **sample);
    live_samples++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) {
    free(sample);
    live_samples--;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t device, unsigned int instance, nvmlGpmSample_t sample) {
    if (index_of(device) >= MIG_BASE) return NVML_ERROR_INVALID_ARGUMENT;
    CHECK("gpm");
    *sample = (struct nvmlGpmSample_st){now(), index_of(device) + 1000 * instance};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t sample) { return nvmlGpmMigSampleGet(device, 0, sample); }

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
    static const char *const names[NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC + 1] = {
        [NVML_GPM_METRIC_GRAPHICS_UTIL] = "kernel_percent",
        [NVML_GPM_METRIC_SM_UTIL] = "sm_percent",
        [NVML_GPM_METRIC_SM_OCCUPANCY] = "occupancy_percent",
        [NVML_GPM_METRIC_ANY_TENSOR_UTIL] = "tensor_percent",
        [NVML_GPM_METRIC_DRAM_BW_UTIL] = "dram_percent",
        [NVML_GPM_METRIC_PCIE_TX_PER_SEC] = "pcie_tx_mib",
        [NVML_GPM_METRIC_PCIE_RX_PER_SEC] = "pcie_rx_mib",
        [NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC] = "nvlink_rx_mib",
        [NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC] = "nvlink_tx_mib",
    };
    nvmlGpmSample_t older = request->sample1, newer = request->sample2;
    if (request->version != NVML_GPM_METRICS_GET_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    if (!older->seconds || older->owner != newer->owner || newer->seconds - older->seconds <= 0.1)
        return NVML_ERROR_INVALID_ARGUMENT;
    double noise = get("noise", 0), scale = newer->owner < 1000 ? 1 : get_numbered("instance%ld_scale", newer->owner / 1000, 1);
    for (nvmlGpmMetric_t *metric = request->metrics; metric < request->metrics + request->numMetrics; metric++) {
        int known = metric->metricId < sizeof names / sizeof *names && names[metric->metricId];
        double value = known ? get(names[metric->metricId], -1) : -1;
        if (value == -2) continue; /* The driver leaves the slot alone. */
        metric->nvmlReturn = value == -1 ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
        metric->value = value == -1 ? 0 : value * scale * (1 - noise * drand48());
    }
    return NVML_SUCCESS;
}
#endif

/* Finds the numbers N of the settings "pidN" that are on this device and in one of NVML's lists. A process
 * is in a list if its setting for that list is not zero: "pidN_listed", "pidN_mps" or "pidN_sm_percent". */
static unsigned int find_processes(nvmlDevice_t device, const char *list, int fallback, long *numbers) {
    unsigned int count = 0;
    for (long n = 0; n < MAX_PROCESSES && get_numbered("pid%ld", n, -1) >= 0; n++)
        if (get_numbered("pid%ld_gpu", n, 0) == index_of(device) && get_numbered(list, n, fallback)) numbers[count++] = n;
    return count;
}

/* Fills a process list as NVML does: a buffer that is too small gets an error and the needed count. */
static nvmlReturn_t fill_list(nvmlDevice_t device, const char *which, int fallback, unsigned int *count, nvmlProcessInfo_t *infos) {
    static int grown;
    long numbers[MAX_PROCESSES];
    CHECK("processes");
    unsigned int capacity = infos ? *count : 0;
    if ((*count = find_processes(device, which, fallback, numbers)) > capacity) return NVML_ERROR_INSUFFICIENT_SIZE;
    if (infos && get("list_grows", 0) && (grown = !grown)) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned int i = 0; i < *count; i++) {
        double bytes = get_numbered("pid%ld_bytes", numbers[i], -1);
        infos[i].pid = get_numbered("pid%ld", numbers[i], 0);
        infos[i].usedGpuMemory = bytes < 0 ? (unsigned long long)NVML_VALUE_NOT_AVAILABLE : (unsigned long long)bytes;
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned int *count, nvmlProcessInfo_t *infos) {
    return fill_list(device, "pid%ld_listed", 1, count, infos);
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device, unsigned int *count, nvmlProcessInfo_t *infos) {
    return fill_list(device, "pid%ld_mps", 0, count, infos);
}

/* The body of both functions that report the processes' utilization. */
#define ACTIVITY(samples, count) \
    long numbers[MAX_PROCESSES]; \
    unsigned int capacity = samples ? count : 0; \
    if (!(count = find_processes(device, "pid%ld_sm_percent", 0, numbers))) return get("nobody_ran_code", NVML_ERROR_NOT_FOUND); \
    if (count > capacity) return NVML_ERROR_INSUFFICIENT_SIZE; \
    for (unsigned int i = 0; i < count; i++) { \
        samples[i].pid = get_numbered("pid%ld", numbers[i], 0); \
        samples[i].smUtil = get_numbered("pid%ld_sm_percent", numbers[i], 0); \
    } \
    return NVML_SUCCESS

nvmlReturn_t nvmlDeviceGetProcessUtilization(
    nvmlDevice_t device, nvmlProcessUtilizationSample_t *samples, unsigned int *count, unsigned long long since_us) {
    CHECK("activity");
    if (llabs((long long)(since_us / 1000000) - time(NULL)) > 60) return NVML_ERROR_INVALID_ARGUMENT;
    ACTIVITY(samples, *count);
}

nvmlReturn_t nvmlDeviceGetProcessesUtilizationInfo(nvmlDevice_t device, nvmlProcessesUtilizationInfo_t *info) {
    CHECK("newer_activity");
    ACTIVITY(info->procUtilArray, info->processSamplesCount);
}
