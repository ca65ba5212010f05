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
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=json.dumps(specs).encode(),
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise UnavailableError(f"could not draw the charts within {_TIMEOUT_SECONDS} s") from None
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UnavailableError(f"could not draw the charts: {reason}")
    return list(json.loads(done.stdout))


if __name__ == "__main__":
    import vl_convert

    json.dump(
        [vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]) for spec in json.load(sys.stdin)], sys.stdout
    )
