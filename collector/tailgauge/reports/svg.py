"""Vega-Lite charts to SVG, in a process of their own.

The renderer holds the interpreter's lock for seconds, which in the collector would stop ingest.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from tailgauge_agent.errors import UnavailableError

_TIMEOUT_SECONDS = 50


def to_svgs(specs: Sequence[dict[str, Any]]) -> list[str]:
    return list(json.loads(run_renderer(__name__, specs, "draw the charts"))) if specs else []


def run_renderer(module: str, job: Any, task: str) -> bytes:
    """What `module` prints when it is given `job` as JSON."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", module],
            input=json.dumps(job).encode(),
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise UnavailableError(f"could not {task} within {_TIMEOUT_SECONDS} s") from None
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UnavailableError(f"could not {task}: {reason or f'it ended with status {done.returncode}'}")
    return done.stdout


if __name__ == "__main__":
    import vl_convert

    json.dump(
        [vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]) for spec in json.load(sys.stdin)], sys.stdout
    )
