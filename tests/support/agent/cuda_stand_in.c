/* A stand-in for libcuda.so.1. Its work only takes time, and shows in the NVML stand-in's readings.
 *
 * Each process keeps a note of what it is doing, in the folder STAND_IN_CUDA_NOTES. Whenever that changes, it
 * rewrites the NVML stand-in's state from the file "base" in that folder, and from all the notes.
 *
 * Settings, each in a variable STAND_IN_CUDA_NAME:
 *   READ_RATIO  The share of the true rates and activity that NVML shows.
 *   PID_OFFSET  NVML shows each pid this much too high, as from outside a container.
 *   EXCLUSIVE   Only one process gets a context.
 *   INIT_ERROR  What cuInit returns.
 *
 * With `-include cuda.h`, the compiler holds each function against NVIDIA's declaration. */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#ifndef CUDA_VERSION
typedef int CUresult, CUdevice, CUdevice_attribute;
typedef unsigned long long CUdeviceptr;
typedef void *CUcontext, *CUmodule, *CUfunction, *CUstream;
typedef struct { char bytes[16]; } CUuuid;
#endif

enum { INVALID_VALUE = 1, DEVICE_UNAVAILABLE = 46, INVALID_CONTEXT = 201, NOT_FOUND = 500 };
enum { IDLE, WITHIN_GPU, TO_GPU, TO_HOST, KERNEL };
#define HBM_PEAK_BYTES_PER_SECOND 3352.32e9 /* That of the NVML stand-in's H100. */
#define PIECE_MICROSECONDS 10000
#define MAX_NOTE_AGE_SECONDS 0.9 /* A process with an older note has stopped working. */
/* Addresses and handles need all 64 bits, so that a call that cuts them to 32 fails. */
#define ON_GPU 0x7f0000000000ULL
#define ON_HOST ((void *)0x7e0000000000ULL)
#define CONTEXT ((CUcontext)0x7d0000000000ULL)
#define MODULE ((CUmodule)0x7c0000000000ULL)
#define FUNCTION ((CUfunction)0x7b0000000000ULL)

static int has_context, current_work;
static double work_started_at, work_bytes;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static double get(const char *name, double fallback) {
    char variable[64];
    snprintf(variable, sizeof variable, "STAND_IN_CUDA_%s", name);
    return getenv(variable) ? atof(getenv(variable)) : fallback;
}

/* Notes this process's work, rewrites NVML's state, and returns the number of processes with a context. */
static int publish(int work, double bytes_per_second) {
    int pids[8], works[8], count = 0, busy_count = 0;
    double rates[KERNEL + 1] = {0}, ratio = get("READ_RATIO", 1), rate, noted_at;
    char name[32];
    if (chdir(getenv("STAND_IN_CUDA_NOTES"))) abort();
    int lock = open("base", O_RDONLY);
    flock(lock, LOCK_EX);
    snprintf(name, sizeof name, "%d", getpid());
    FILE *file = fopen(name, "w");
    fprintf(file, "%d %f %f", work, bytes_per_second, now());
    fclose(file);

    DIR *folder = opendir(".");
    for (struct dirent *entry; count < 8 && (entry = readdir(folder));) {
        if (!(pids[count] = atoi(entry->d_name))) continue;
        file = fopen(entry->d_name, "r");
        if (fscanf(file, "%d %lf %lf", &works[count], &rate, &noted_at) != 3) abort();
        fclose(file);
        if (now() - noted_at > MAX_NOTE_AGE_SECONDS) works[count] = IDLE;
        rates[works[count]] += rate * ratio;
        busy_count += works[count++] == KERNEL;
    }
    closedir(folder);

    /* The first line of a name is the one that counts, so the base overrides what follows. */
    FILE *base = fopen("base", "r");
    file = fopen("new", "w");
    for (int character; (character = fgetc(base)) != EOF;) fputc(character, file);
    fprintf(file, "kernel_percent %f\n", busy_count ? 100 * ratio : 0);
    fprintf(file, "sm_percent %f\ndram_percent %f\npcie_rx_mib %f\npcie_tx_mib %f\n", busy_count ? 100 * ratio : 0,
            100 * rates[WITHIN_GPU] / HBM_PEAK_BYTES_PER_SECOND, rates[TO_GPU] / (1 << 20), rates[TO_HOST] / (1 << 20));
    for (int i = 0; i < count; i++)
        fprintf(file, "pid%d %.0f\npid%d_sm_percent %f\n", i, pids[i] + get("PID_OFFSET", 0), i,
                works[i] == KERNEL ? 100 * ratio / busy_count : 0);
    fclose(base);
    fclose(file);
    rename("new", getenv("NVML_STAND_IN_STATE"));
    close(lock);
    return count;
}

/* Does one piece of work. The rate shown is the one achieved, so a slow machine changes no result. */
static CUresult do_work(int work, double bytes) {
    if (!has_context) return INVALID_CONTEXT;
    if (work != current_work) current_work = work, work_started_at = now(), work_bytes = 0;
    usleep(PIECE_MICROSECONDS);
    work_bytes += bytes;
    publish(work, work_bytes / (now() - work_started_at));
    return 0;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = (int)error == DEVICE_UNAVAILABLE ? "CUDA_ERROR_DEVICE_UNAVAILABLE" : NULL;
    return *name ? 0 : INVALID_VALUE;
}

CUresult cuInit(unsigned int flags) { return flags ? INVALID_VALUE : get("INIT_ERROR", 0); }
CUresult cuDeviceGetCount(int *count) { return *count = 1, 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, 0; }

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    *uuid = (CUuuid){{0, 0, 0, (char)0xa0}};
    return 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = 132;
    return attribute == 16 ? 0 : INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = CONTEXT;
    return publish(IDLE, 0) > 1 && get("EXCLUSIVE", 0) ? DEVICE_UNAVAILABLE : 0;
}

CUresult cuCtxSetCurrent(CUcontext context) { return (has_context = context == CONTEXT) ? 0 : INVALID_CONTEXT; }

CUresult cuCtxSynchronize(void) { return has_context ? 0 : INVALID_CONTEXT; }

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) { return *address = ON_GPU, has_context ? 0 : INVALID_CONTEXT; }
CUresult cuMemAllocHost_v2(void **address, size_t bytes) { return *address = ON_HOST, has_context ? 0 : INVALID_CONTEXT; }

CUresult cuMemcpyDtoD_v2(CUdeviceptr target, CUdeviceptr source, size_t bytes) {
    return target == ON_GPU && source == ON_GPU ? do_work(WITHIN_GPU, 2.0 * bytes) : INVALID_VALUE;
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr target, const void *source, size_t bytes) {
    return target == ON_GPU && source == ON_HOST ? do_work(TO_GPU, bytes) : INVALID_VALUE;
}

CUresult cuMemcpyDtoH_v2(void *target, CUdeviceptr source, size_t bytes) {
    return target == ON_HOST && source == ON_GPU ? do_work(TO_HOST, bytes) : INVALID_VALUE;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = MODULE;
    return strstr(image, ".entry spin(") ? 0 : INVALID_VALUE;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = FUNCTION;
    return module == MODULE && !strcmp(name, "spin") ? 0 : NOT_FOUND;
}

CUresult cuLaunchKernel(
    CUfunction function, unsigned int grid_x, unsigned int grid_y, unsigned int grid_z, unsigned int block_x,
    unsigned int block_y, unsigned int block_z, unsigned int shared_bytes, CUstream stream, void **arguments, void **extra) {
    int fills_gpu = grid_x * grid_y * grid_z >= 132 && block_x * block_y * block_z >= 32;
    int is_right = function == FUNCTION && fills_gpu && !shared_bytes && !stream && !extra;
    return is_right && *(unsigned long long *)arguments[0] == PIECE_MICROSECONDS * 1000 ? do_work(KERNEL, 0) : INVALID_VALUE;
}
