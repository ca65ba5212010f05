"""Readings from NVML and /proc."""
