"""Joins the engines in a Prometheus to the exporters that describe their pods, nodes and GPUs.

Start at `joiner`. `placement` decides where each engine runs. There is one module for each exporter, which
both asks for its series and converts them to those that the agent would have sent. A wrong join would accuse
the wrong pod, so whatever fits in more than one way is left out.
"""

from tailgauge.readers.prometheus.exporters.joiner import ExporterJoiner, JoinedPage
from tailgauge.readers.prometheus.exporters.naming import EngineTarget
from tailgauge.readers.prometheus.exporters.placement import Placement

__all__ = ["EngineTarget", "ExporterJoiner", "JoinedPage", "Placement"]
