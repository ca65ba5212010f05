"""The child process that talks to NVML. It imports only `pynvml` and the standard library."""
