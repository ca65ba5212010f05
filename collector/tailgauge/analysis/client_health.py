"""Whether the load generator kept up, so that what it measured is the server's doing."""

from collections.abc import Sequence

import numpy as np

from tailgauge.model.certificates import ClientHealth, Measurement
from tailgauge.model.units import counted, format_seconds

# A late stamp spoils two gaps, so one in a hundred could already make a P99.
_STAMPS_PERCENT = 99.9
_MOST_IDLE_RATIO = 0.05


def client_health(measured: Measurement, tolerance_seconds: float) -> ClientHealth:
    errors = np.asarray(measured.timing_errors_seconds, float)
    chunks = sum(len(call.gaps_seconds) + 1 for call in measured.calls)
    errors = np.concatenate([errors, np.zeros(max(chunks - len(errors), 1))])
    error_seconds = float(np.percentile(errors, _STAMPS_PERCENT))
    late_seconds = _percentile(measured.late_starts_seconds, 99)
    turnarounds, busy_seconds = measured.turnarounds_seconds, sum(c.e2e_seconds or 0 for c in measured.calls)
    idle_ratio = (
        sum(turnarounds) / (sum(turnarounds) + busy_seconds) if turnarounds and busy_seconds else None
    )
    fell_behind = (late_seconds or 0) > max(tolerance_seconds, _MOST_IDLE_RATIO * measured.seconds)

    problems = []
    if error_seconds > tolerance_seconds:
        problems.append(f"it may have timed tokens {format_seconds(error_seconds)} late")
    if late_seconds and late_seconds > tolerance_seconds:
        problems.append(f"it started requests {format_seconds(late_seconds)} late")
    if was_idle := (idle_ratio or 0) > _MOST_IDLE_RATIO and np.mean(turnarounds) > tolerance_seconds:
        problems.append(f"it left its streams idle {idle_ratio:.0%} of the time")
    if measured.unsent:
        problems.append(f"it had no socket for {counted(measured.unsent, 'request')}")
    return ClientHealth(
        kept_up=not problems,
        held_load=not (was_idle or measured.unsent or fell_behind),
        problem=f"The client could not keep up: {', and '.join(problems)}." if problems else None,
        timing_error_p999_seconds=error_seconds,
        timing_error_worst_seconds=float(errors.max()),
        late_start_p99_seconds=late_seconds,
        late_start_worst_seconds=max(measured.late_starts_seconds, default=None),
        idle_ratio=idle_ratio,
        loop_lag_p99_seconds=_percentile(measured.loop_lags_seconds, 99),
        fastest_connect_seconds=min(measured.connects_seconds, default=None),
        cpu_ratio=measured.cpu_ratio,
        unsent=measured.unsent,
    )


def _percentile(values: Sequence[float], percent: float) -> float | None:
    return float(np.percentile(values, percent)) if len(values) else None
