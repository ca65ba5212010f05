"""Measures the time and memory that `tailgauge analyze --prometheus` takes for a week of 50 replicas.

    .venv/bin/python -m benchmarks.prometheus_week FOLDER

The first run fills a real Prometheus in the folder with simulated scrapes, which takes several minutes, and
later runs use that data again. It exits with 1 if a planted fault or rollout is missed, or anything else is
blamed on a neighbor or on the hardware.
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Incident
from tailgauge.model.latency.summary import DiagnosisCoverage, FleetSummary
from tailgauge.model.times import SECOND_US, format_rfc3339, to_datetime

from .cluster import (
    SCENES_PER_PART,
    SLOWDOWNS_BY_ROLLOUT,
    START_UNIX_SECONDS,
    Node,
    PlantedFault,
    simulate_all_scenes,
)
from .remote_write import encode_write_request
from .scenes import FAULTS, SCENE_SECONDS

# These are the blocks of a Prometheus with the default retention.
_MAX_BLOCK = "36h"
_START_SECONDS = 300
# A queue takes up to this long to drain after a fault.
_AFTERMATH_SECONDS = 180


@contextmanager
def run_prometheus(folder: Path) -> Iterator[httpx2.Client]:
    """Runs a Prometheus on the folder's data for the length of the block, and yields a client of it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    (folder / "prometheus.yml").touch()
    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--storage.tsdb.retention.time=100y",
        f"--storage.tsdb.max-block-duration={_MAX_BLOCK}",
        "--web.enable-remote-write-receiver",
        f"--web.listen-address={address}",
    ]
    with (
        (folder / "prometheus.log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
        httpx2.Client(base_url=f"http://{address}", timeout=_START_SECONDS, trust_env=False) as http,
    ):
        try:
            _wait_until_ready(process, http)
            yield http
        finally:
            process.terminate()


def _wait_until_ready(process: subprocess.Popen[bytes], http: httpx2.Client) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx2.TransportError):
            if http.get("/-/ready").is_success:
                return
        time.sleep(0.2)
    sys.exit("Prometheus did not start; see prometheus.log in the folder")


def read_cpu_seconds(prometheus: httpx2.Client) -> float:
    lines = prometheus.get("/metrics").text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("process_cpu_seconds_total "))


def fill(prometheus: httpx2.Client, nodes: Sequence[Node], scene_count: int) -> str:
    """Sends all samples, waits until Prometheus has compacted them, and says how many they were."""
    scenes = simulate_all_scenes()
    sample_count = 0
    for first in range(0, scene_count, SCENES_PER_PART):
        for node in nodes:
            all_series = node.make_part(range(first, min(first + SCENES_PER_PART, scene_count)), scenes)
            prometheus.post("/api/v1/write", content=encode_write_request(all_series)).raise_for_status()
            sample_count += sum(len(series.values) for series in all_series)
    cpu_seconds = 0.0
    while (latest_cpu_seconds := read_cpu_seconds(prometheus)) > cpu_seconds + 0.5:
        cpu_seconds = latest_cpu_seconds
        time.sleep(10)
    return f"{sample_count:,} samples"


def analyze(prometheus: httpx2.Client, scene_count: int, summary_path: Path) -> FleetSummary:
    """Runs the command, prints what it took, and returns its result."""
    start, end = (
        format_rfc3339(to_datetime((START_UNIX_SECONDS + seconds) * SECOND_US))
        for seconds in (0, scene_count * SCENE_SECONDS)
    )
    command = [sys.executable, "-m", "tailgauge", "analyze", "--json", f"--prometheus={prometheus.base_url}"]
    server_cpu_seconds = read_cpu_seconds(prometheus)
    began = time.perf_counter()
    with (
        summary_path.open("wb") as output,
        subprocess.Popen([*command, f"--from={start}", f"--to={end}"], stdout=output) as process,
    ):
        _, _, usage = os.wait4(process.pid, 0)
    print(
        f"{time.perf_counter() - began:.1f} s and {usage.ru_maxrss / 1024:,.0f} MB;"
        f" CPU: tailgauge {usage.ru_utime + usage.ru_stime:.1f} s,"
        f" Prometheus {read_cpu_seconds(prometheus) - server_cpu_seconds:.1f} s"
    )
    return FleetSummary.model_validate_json(summary_path.read_bytes())


def _is_about(incident: Incident, planted: PlantedFault) -> bool:
    end_seconds = planted.start_unix_seconds + planted.fault.seconds + _AFTERMATH_SECONDS
    ends_after_start = incident.end is None or incident.end.timestamp() > planted.start_unix_seconds
    return incident.node == planted.node and incident.start.timestamp() < end_seconds and ends_after_start


def score(summary: FleetSummary, nodes: Sequence[Node]) -> bool:
    """Prints how the result compares with what was planted, and returns whether it is right."""
    are_incidents_right = _score_incidents(summary.incidents, [node.planted_fault for node in nodes])
    are_rollouts_right = _score_rollouts(summary, nodes)
    coverage = DiagnosisCoverage.add_up([deployment.coverage for deployment in summary.deployments])
    print(
        f"Diagnosed: {coverage.diagnosed_seconds / 3600:,.0f} of"
        f" {coverage.decoding_seconds / 3600:,.0f} hours with traffic"
    )
    return are_incidents_right and are_rollouts_right


def _score_incidents(incidents: Sequence[Incident], all_planted: Sequence[PlantedFault]) -> bool:
    missed_count = 0
    for fault in FAULTS:
        matches = [
            [incident for incident in incidents if _is_about(incident, planted)]
            for planted in all_planted
            if planted.fault is fault
        ]
        found_count = sum(
            any(incident.cause in fault.causes and fault.mention in incident.summary for incident in match)
            for match in matches
        )
        causes = _count_causes([incident.cause for match in matches for incident in match])
        print(f"{fault.name}: {found_count} of {len(matches)} found ({causes})")
        missed_count += len(matches) - found_count

    other_causes = [
        incident.cause
        for incident in incidents
        if not any(_is_about(incident, planted) for planted in all_planted)
    ]
    print(f"Other incidents: {_count_causes(other_causes)}")
    return not missed_count and all(
        cause.traits.follows_traffic or cause is Cause.UNEXPLAINED for cause in other_causes
    )


def _score_rollouts(summary: FleetSummary, nodes: Sequence[Node]) -> bool:
    for rollout in summary.rollouts:
        print(f"Rollout of {rollout.deployment}: {rollout.summary}")
    deployments = sorted({node.deployment for node in nodes} & SLOWDOWNS_BY_ROLLOUT.keys())
    found = sorted((rollout.deployment, rollout.regression) for rollout in summary.rollouts)
    return found == [(deployment, SLOWDOWNS_BY_ROLLOUT[deployment] > 1) for deployment in deployments]


def _count_causes(causes: Sequence[Cause]) -> str:
    return ", ".join(f"{count} {cause}" for cause, count in Counter(causes).most_common()) or "none"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where to keep Prometheus's data")
    parser.add_argument("--replicas", type=int, default=50, choices=range(1, 101), metavar="1..100")
    parser.add_argument("--days", type=int, default=7, choices=range(1, 31), metavar="1..30")
    arguments = parser.parse_args()
    scene_count = arguments.days * 86_400 // SCENE_SECONDS
    nodes = [Node(number, scene_count) for number in range(arguments.replicas)]

    folder = arguments.folder / f"{arguments.replicas}-replicas-{arguments.days}-days"
    filled_path = folder / "filled"
    if not filled_path.exists():
        shutil.rmtree(folder / "data", ignore_errors=True)  # It is from a run that was interrupted.
        folder.mkdir(parents=True, exist_ok=True)
        with run_prometheus(folder) as prometheus:
            filled_path.write_text(fill(prometheus, nodes, scene_count))
    print(f"{arguments.replicas} simulated replicas for {arguments.days} days: {filled_path.read_text()}")
    with run_prometheus(folder) as prometheus:
        summary = analyze(prometheus, scene_count, folder / "summary.json")
    sys.exit(0 if score(summary, nodes) else 1)


if __name__ == "__main__":
    main()
