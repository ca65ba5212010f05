"""A GPU's slow readings: energy, throttling, the PCIe link and errors. Most are running totals."""

import time
from typing import Any

import pynvml as nvml

from tailgauge_agent.sources.nvml.calls import Calls
from tailgauge_agent.sources.totals import Totals

_ALL_LINKS = 0xFFFFFFFF  # The default scope, 0, is the first link alone.
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # By a field's type.
_CORRECTED, _UNCORRECTED, _SINCE_DRIVER_LOAD = 0, 1, 0


class Health:
    def __init__(self, handle: Any, call: Calls, driver_branch: int) -> None:
        self._handle, self._call = handle, call
        self._totals: Totals[str] = Totals()
        self._read_at = 0.0
        # Field: name, and the factor that makes seconds or bytes of it.
        self._fields: dict[int | tuple[int, int], tuple[str, float]] = {74: ("power_capped_ratio", 1e-9)}
        if driver_branch >= 575:  # That branch numbers them differently, and earlier ones lack them.
            first = 251 if driver_branch < 580 else 269
            names = ("software_thermal", "hardware_thermal", "power_brake_ratio")
            self._fields |= {first + offset: (name, 1e-9) for offset, name in enumerate(names)}
        else:
            for name in ("thermal_slowdown_ratio", "power_brake_ratio"):
                call.problems[name] = "it needs driver 575 or later"

    def count_nvlink(self) -> None:
        """For GPUs without GPM."""
        self._fields[138, _ALL_LINKS] = ("nvlink_tx_bytes_per_second", 1024)
        self._fields[139, _ALL_LINKS] = ("nvlink_rx_bytes_per_second", 1024)

    def read(self) -> dict[str, float]:
        call, handle = self._call, self._handle
        now = time.monotonic()
        elapsed_seconds, self._read_at = now - self._read_at, now
        millijoules = call("energy_joules", nvml.nvmlDeviceGetTotalEnergyConsumption, handle)
        amounts = {
            "energy_joules": None if millijoules is None else millijoules / 1000,
            "pcie_replays": call("pcie_replays", nvml.nvmlDeviceGetPcieReplayCounter, handle),
        }
        for name, kind in (("ecc_corrected_errors", _CORRECTED), ("ecc_uncorrected_errors", _UNCORRECTED)):
            amounts[name] = call(name, nvml.nvmlDeviceGetTotalEccErrors, handle, kind, _SINCE_DRIVER_LOAD)
        known = {name: amount for name, amount in amounts.items() if amount is not None}
        increases = self._totals.increases(known | self._field_totals())
        values = {
            name: rise if name in amounts else rise / elapsed_seconds for name, rise in increases.items()
        }
        if thermal := [
            values.pop(name) for name in ("software_thermal", "hardware_thermal") if name in values
        ]:
            values["thermal_slowdown_ratio"] = max(thermal)
        # The driver's clock and ours are read a moment apart.
        values |= {name: 1.0 for name, value in values.items() if name.endswith("_ratio") and 1 < value < 1.2}

        memory = call("gpu_memory_bytes", nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
        gauges = {
            "gpu_memory_bytes": memory and memory.used,
            "pcie_link_generation": call(
                "pcie_link_generation", nvml.nvmlDeviceGetCurrPcieLinkGeneration, handle
            ),
            "pcie_link_width": call("pcie_link_width", nvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
        }
        return values | {name: value for name, value in gauges.items() if value is not None}

    def _field_totals(self) -> dict[str, float]:
        entries = self._call(
            "throttling counters", nvml.nvmlDeviceGetFieldValues, self._handle, list(self._fields)
        )
        totals = {}
        for entry, (name, factor) in zip(entries or (), self._fields.values(), strict=False):
            if entry.nvmlReturn or entry.valueType >= len(_VALUE_MEMBERS):
                shown = "thermal_slowdown_ratio" if name.endswith("_thermal") else name
                self._call.problems[shown] = str(nvml.NVMLError(entry.nvmlReturn or 999))
            else:
                totals[name] = getattr(entry.value, _VALUE_MEMBERS[entry.valueType]) * factor
        return totals
