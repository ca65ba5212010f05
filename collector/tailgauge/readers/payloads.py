"""Defines the things that a file reader yields, and words the warnings about skipped input."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tailgauge.model.benchmarks.nccl import NcclTest
from tailgauge.model.telemetry.skips import Skip
from tailgauge.model.telemetry.tables import TableColumns
from tailgauge.readers.prometheus.raw_series import RawSeries
from tailgauge_agent.shared.otlp.messages import Export

# Reasons for a `Skip`. Users see them as keys of a summary's `skipped`.
BAD_LINE = "unreadable line or record"
SUMMARY_ONLY = "summary without single requests"

# A warning names this many of the lines or spans that were skipped for one reason, and counts the rest.
_MAX_EXAMPLES_PER_REASON = 5


@dataclass(frozen=True)
class SampleBatchPayload:
    """A batch of GPU and host samples, in the JSON form that the agent sends."""

    document: dict[str, Any]
    is_from_prometheus: bool = False


@dataclass(frozen=True)
class SavedReply:
    """The series in a reply of Prometheus's query API. `files` turns them into batches of samples."""

    file_name: str
    series: list[RawSeries]


@dataclass(frozen=True)
class ReaderWarning:
    """Tells the user about something that a reader had to assume, or that makes the figures doubtful."""

    text: str
    unsound_deployment: str | None = None  # If set, this deployment's figures must not pass `--check`.
    lacks_engines: bool = False  # If so, its source has engines that were left out, and nothing may pass.


@dataclass(frozen=True)
class ExporterNotes:
    """Says which exporters' series in the saved replies were joined to the engines, and which were not."""

    sentences: Sequence[str]


# Requests from every format become OTLP exports, so files and live traffic go through the same span reader.
Payload = Export | SampleBatchPayload | Skip | ReaderWarning | TableColumns | NcclTest | ExporterNotes
FilePayload = Payload | SavedReply  # What a file gives before its replies are converted.


def describe_problems(skips: Sequence[Skip], impossible_fields: Counter[str]) -> list[str]:
    """Returns one warning for each reason that input was rejected, and one for all impossible values.

    `impossible_fields` counts, by field name, the values that were out of range and so became unknown.
    """
    subjects_by_reason: dict[str, list[str]] = {}
    for skip in skips:
        if skip.is_rejected:
            subjects_by_reason.setdefault(skip.reason, []).append(skip.subject)

    warnings = []
    for reason, subjects in subjects_by_reason.items():
        distinct_subjects = list(dict.fromkeys(subjects))
        examples = ", ".join(distinct_subjects[:_MAX_EXAMPLES_PER_REASON])
        if len(distinct_subjects) > _MAX_EXAMPLES_PER_REASON:
            examples += ", ..."
        warnings.append(f"skipped {len(subjects)} as {reason!r}: {examples}")
    if impossible_fields:
        field_counts = ", ".join(f"{name} ({count})" for name, count in impossible_fields.items())
        warnings.append(f"impossible values were taken as unknown: {field_counts}")
    return warnings
