"""Chooses the folder in which a tap's spans wait."""

import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from tailgauge_agent import serving
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.taps.proxy.settings import Settings

log = logging.getLogger(__name__)


class SpoolFolder(NamedTuple):
    path: Path
    outlives_tap: bool


def claim_spool_folder(settings: Settings, stack: ExitStack) -> SpoolFolder:
    """Holds the folder until `stack` closes. The default goes by the port, so a restart finds it again."""
    if settings.state_dir or settings.port:
        try:
            path = settings.state_dir or serving.user_data_folder("tailgauge-agent") / f"tap-{settings.port}"
            stack.enter_context(serving.own_folder(path, "--state-dir"))
            return SpoolFolder(path, outlives_tap=True)
        except TailgaugeError as error:
            if settings.state_dir:
                raise
            # A container's user often has no home, and that must not keep the tap from passing requests on.
            log.warning("spans wait in a temporary folder, which is removed when the tap stops: %s", error)
    try:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tailgauge-tap-")))
    except OSError:
        raise TailgaugeError(
            "no folder can be written for the tap's spool; give one with --state-dir"
        ) from None
    return SpoolFolder(path, outlives_tap=False)
