"""Simulated replicas with one trouble, from 300 s to 420 s unless told otherwise."""

import pickle
from dataclasses import replace
from functools import lru_cache

import pytest

from tailgauge.analysis.recording import analyze
from tailgauge.simulator.engine import Conditions
from tailgauge.simulator.fleet import CODE, QWEN_14B
from tailgauge.simulator.node import Node, NodeSpec
from tailgauge_agent.otlp.messages import Export
from tests.support.payloads import T0, read_batches, read_spans


def troubled_node(
    seed=0, start=300, end=420, origin=T0, name="chat", visible=True, duty=(1, 1), spec=None, **trouble
):
    def conditions(now):
        troubled = start <= now - origin < end and int(now - origin - start) % duty[1] < duty[0]
        return Conditions(**trouble) if troubled else Conditions()

    plain = NodeSpec("gpu-07", name, QWEN_14B, CODE, conditions, processes_visible=visible)
    return Node(replace(plain, **spec or {}), origin, seed)


def together(*scenes):
    """The spans of all, then each one's samples."""
    export = Export()
    for spans, _ in scenes:
        export.MergeFrom(spans)
    return export, *(samples for _, samples in scenes)


def scene(seconds=600, **options):
    """Each caller gets its own copy, and may change it."""
    if "conditions" in (options.get("spec") or {}):  # A function cannot be a key.
        return troubled_node(**options).advance(T0 + seconds)
    return pickle.loads(_pickled_scene(seconds, pickle.dumps(sorted(options.items()))))


@lru_cache(maxsize=64)
def _pickled_scene(seconds, pickled_options):
    return pickle.dumps(troubled_node(**dict(pickle.loads(pickled_options))).advance(T0 + seconds))


def summary_of(export, *batches):
    return analyze(read_spans(export).requests(), read_batches(*batches).series(), [])


def incidents_of(export, *batches):
    return summary_of(export, *batches).incidents


def seconds_of(incident, origin=T0):
    return incident.start.timestamp() - origin, incident.end and incident.end.timestamp() - origin


def assert_alike(these, those):
    """The same findings. The store rounds some times to float32, which moves the last digits."""

    def essence(incident):
        figures = {figure.what: pytest.approx(figure.value, rel=0.02) for figure in incident.evidence}
        return incident.model_dump(exclude={"evidence"}), figures

    assert these
    for this, that in zip(these, those, strict=True):
        assert essence(this) == (essence(that)[0], {one.what: one.value for one in that.evidence})
