"""The columns of `nvidia-smi --query-gpu` and `nvidia-smi dmon`, and what their cells mean."""

import math
import re
from collections.abc import Mapping

_MIB = 2**20
# Column: metric and factor. Of two columns for one metric, the first here wins.
GAUGES = {
    "utilization.gpu": ("gpu_busy_time_ratio", 0.01),
    "utilization.memory": ("memory_busy_time_ratio", 0.01),
    "clocks.current.sm": ("sm_clock_mhz", 1),
    "clocks.sm": ("sm_clock_mhz", 1),
    "power.draw": ("power_watts", 1),
    "power.draw.average": ("power_watts", 1),
    "power.draw.instant": ("power_watts", 1),
    "temperature.gpu": ("temperature_celsius", 1),
    "memory.used": ("gpu_memory_bytes", _MIB),
    "pcie.link.gen.gpucurrent": ("pcie_link_generation", 1),
    "pcie.link.gen.current": ("pcie_link_generation", 1),
    "pcie.link.width.current": ("pcie_link_width", 1),
    "clocks_event_reasons.active": ("clock_event_reasons", 1),
    "pwr": ("power_watts", 1),
    "gtemp": ("temperature_celsius", 1),
    "pclk": ("sm_clock_mhz", 1),
    "fb": ("gpu_memory_bytes", _MIB),
    "pviol": ("power_capped_ratio", 0.01),
    # These four are dmon's lower-grade columns: not SM activity, not HBM bandwidth, and only a glimpse.
    "sm": ("gpu_busy_time_ratio", 0.01),
    "mem": ("memory_busy_time_ratio", 0.01),
    "rxpci": ("pcie_rx_spot_bytes_per_second", 1e6),
    "txpci": ("pcie_tx_spot_bytes_per_second", 1e6),
    "smutil": ("sm_active_ratio", 0.01),
    "smocc": ("sm_occupancy_ratio", 0.01),
    "mmaact": ("tensor_active_ratio", 0.01),
    "dram": ("hbm_bandwidth_ratio", 0.01),
    "pcirx": ("pcie_rx_bytes_per_second", _MIB),
    "pcitx": ("pcie_tx_bytes_per_second", _MIB),
    "nvlrx": ("nvlink_rx_bytes_per_second", _MIB),
    "nvltx": ("nvlink_tx_bytes_per_second", _MIB),
}
MICROSECOND_TOTALS = {
    "clocks_event_reasons_counters.sw_power_cap": "power_capped_ratio",
    "clocks_event_reasons_counters.sw_thermal_slowdown": "thermal_slowdown_ratio",
    "clocks_event_reasons_counters.hw_thermal_slowdown": "thermal_slowdown_ratio",
    "clocks_event_reasons_counters.hw_power_brake_slowdown": "power_brake_ratio",
}
_REASON_BITS = {
    "gpu_idle": 0x1,
    "applications_clocks_setting": 0x2,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
}
_NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)\s*(?:%|W|MHz|MiB|C|us)?", re.IGNORECASE)
_MISSING = ("", "-", "n/a")


def column_name(heading: str) -> str:
    name = heading.partition("[")[0].strip().lstrip("#").strip().lower()
    return name.replace("clocks_throttle_reasons", "clocks_event_reasons")  # Renamed in driver 535.


def is_header(names: list[str]) -> bool:
    known = [name for name in names if name in GAUGES or name.startswith("clocks_event_reasons")]
    # dmon's names are ordinary words, so it takes its GPU column as well. pmon's has a pid.
    return any("." in name for name in known) or (bool(known) and "gpu" in names and "pid" not in names)


def number(cell: str) -> float | None:
    """None where nvidia-smi had no value, and NaN where the cell is no number."""
    if cell.lower() in _MISSING or cell.startswith("["):
        return None
    if re.fullmatch(r"0x[0-9a-f]{1,16}", cell, re.IGNORECASE):
        return int(cell, 16)
    return float(match[1]) if (match := _NUMBER.fullmatch(cell)) else math.nan


def row_values(row: Mapping[str, str]) -> dict[str, float]:
    values: dict[str, float] = {}
    for column, (metric, factor) in GAUGES.items():
        if column in row and metric not in values and (value := number(row[column])) is not None:
            values[metric] = value * factor
    active = (
        bit
        for name, bit in _REASON_BITS.items()
        if row.get(f"clocks_event_reasons.{name}", "").lower() == "active"
    )
    # A few flags that are all off do not show that no other was on.
    if mask := sum(active):
        values.setdefault("clock_event_reasons", mask)
    return values
