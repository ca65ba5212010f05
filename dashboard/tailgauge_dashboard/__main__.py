"""Runs the dashboard. Its arguments are Streamlit's options."""

import gc
import sys
import threading
from importlib import import_module
from pathlib import Path

from streamlit.web import cli

_PAGES = ("fleet", "deployment", "incident", "request", "gpus", "sla", "runs", "setup")


def _warm_up() -> None:
    """Streamlit would leave these two seconds to the first visitor, who may just have been paged."""
    for name in _PAGES:
        import_module(f"tailgauge_dashboard.{name}")
    import_module("pyarrow")
    import_module("tailgauge.charts.figures").build_templates()
    gc.freeze()  # Each full collection would walk through all those modules.


if __name__ == "__main__":
    threading.Thread(target=_warm_up, daemon=True).start()
    cli.main(["run", str(Path(__file__).with_name("app.py")), *sys.argv[1:]], prog_name="streamlit")
