"""The time axis that a page's charts share, with the marks of incidents and rollouts on it.

Vega knows only UTC and the browser's time zone. To show any other zone, the axis holds plain Unix
milliseconds, and its ticks and labels are computed here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, time, timedelta
from functools import cached_property
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import altair as alt

from tailgauge.charts.colors import CAUSE_COLORS, CAUSE_SIGNS, GRAY
from tailgauge.charts.figures import (
    DASH_PATTERNS,
    TOOLTIP,
    DataRow,
    DataRows,
    LegendEntry,
    encode_row_color,
    expression,
    use_dataset,
)
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Incident, IncidentMarker
from tailgauge.model.diagnosis.rollouts import Rollout
from tailgauge.model.times import (
    DAY_US,
    HOUR_US,
    MINUTE_US,
    SECOND_US,
    TimeRange,
    ceil_to,
    merge_ranges,
    to_datetime,
    to_unix_us,
)

UTC_ZONE = ZoneInfo("UTC")

# The round distances between ticks to choose from. Beyond these, ticks are a whole number of days apart.
_ROUND_TICK_STEPS_US = (
    SECOND_US // 4,
    SECOND_US // 2,
    *(seconds * SECOND_US for seconds in (1, 2, 5, 10, 15, 30)),
    *(minutes * MINUTE_US for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * HOUR_US for hours in (1, 2, 3, 6, 12)),
)
_MAX_TICKS = 9
_MIN_TICK_STEP_FOR_YEARS_US = 28 * DAY_US  # Ticks this far apart are labeled with the year.

# With more incident bands than this, each is labeled only with its sign, and not with its headline.
_MAX_NAMED_BANDS = 4
# With more than this, they would hide the lines, so they become an unlabeled strip along the top.
_MAX_FULL_HEIGHT_BANDS = 40
# Like incidents merge into one band if they are within this fraction of the axis, which is a pixel or two.
_BAND_MERGE_DIVISOR = 600
# A band that starts beyond this share of the axis has its label on the left, so that it stays in the chart.
_LATE_BAND_RATIO = 0.6
_LABEL_LINE_PIXELS = 14
_ROLLOUT_DASH = 1  # An index into `DASH_PATTERNS`.
_MAX_NAMED_ROLLOUTS = 3  # With more than this, only a tooltip says what each changed.


class _IncidentBand(NamedTuple):
    start_ms: int
    end_ms: int
    cause: Cause
    headline: str


def to_unix_ms(moment: datetime) -> int:
    return to_unix_us(moment) // 1000


@dataclass(frozen=True)
class TimeAxis:
    """A time range in a time zone, and the incidents and rollouts that every chart on it marks."""

    start: datetime
    end: datetime
    incidents: Sequence[Incident | IncidentMarker] = ()
    zone: ZoneInfo = UTC_ZONE
    rollouts: Sequence[Rollout] = ()
    # A page's charts mostly have the same steps, so each step's heading is worked out only once.
    _tooltip_headings: dict[tuple[int, int], list[str]] = field(default_factory=dict, init=False)

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """The arguments for `ChartTemplate.fill` that a chart with `encode_time` needs."""
        start_us = to_unix_us(self.start)
        end_us = to_unix_us(self.end)
        min_step_us = max((end_us - start_us) // _MAX_TICKS, 1)
        candidates_us = (step_us for step_us in _ROUND_TICK_STEPS_US if step_us >= min_step_us)
        step_us = next(candidates_us, ceil_to(min_step_us, DAY_US))
        ticks_us = self._place_ticks_us(start_us, end_us, step_us)
        return {
            "time_range": [start_us // 1000, end_us // 1000],
            "ticks": [tick_us // 1000 for tick_us in ticks_us],
            "labels": [self._format_tick(tick_us, step_us) for tick_us in ticks_us],
            "x_title": self.end.astimezone(self.zone).tzname(),
        }

    @property
    def legend(self) -> list[LegendEntry]:
        """An entry for each color of incident band, with the causes that have it, and one for rollouts."""
        labels_by_style: dict[tuple[str, str], list[str]] = {}
        for cause in dict.fromkeys(band.cause for band in self._bands):
            labels_by_style.setdefault((CAUSE_SIGNS[cause], CAUSE_COLORS[cause]), []).append(cause.label)
        entries = [
            LegendEntry(f"{sign} {', '.join(labels)}", color, "area", opacity=0.45)
            for (sign, color), labels in labels_by_style.items()
        ]
        return (
            [*entries, LegendEntry("rollout", GRAY, dash=_ROLLOUT_DASH)] if self._rollout_marks else entries
        )

    def format_time(self, unix_ms: int) -> str:
        return f"{to_datetime(unix_ms * 1000).astimezone(self.zone):%b %d %H:%M:%S %Z}"

    def build_incident_datasets(self, with_labels: bool) -> dict[str, DataRows]:
        """Returns the datasets for the layers of `make_incident_layers`."""
        rows = [
            {"start": band.start_ms, "end": band.end_ms, "color": CAUSE_COLORS[band.cause]}
            for band in self._bands
        ]
        rollouts: dict[str, DataRows] = {"rollouts": self._build_rollout_rows(with_labels)}
        if len(rows) > _MAX_FULL_HEIGHT_BANDS:
            return {"incident_strip": rows, **rollouts}
        labels = self._build_band_labels() if with_labels else []
        return {"incidents": rows, "incident_labels": labels, **rollouts}

    def build_tooltip_row(self, start_ms: int, end_ms: int, lines: Sequence[str]) -> DataRow:
        """Returns a row for `make_tooltip_layer`. Its text is the time, any incidents, and then `lines`."""
        step = (start_ms, end_ms)
        if step not in self._tooltip_headings:
            headlines = dict.fromkeys(
                f"{CAUSE_SIGNS[band.cause]} {band.headline}"
                for band in self._bands
                if band.start_ms < end_ms and band.end_ms > start_ms
            )
            rollouts = [
                f"Rollout: {label}" for at_ms, label in self._rollout_marks if start_ms <= at_ms < end_ms
            ]
            self._tooltip_headings[step] = [
                self.format_time(start_ms),
                *list(headlines)[:_MAX_NAMED_BANDS],
                *rollouts[:_MAX_NAMED_ROLLOUTS],
            ]
        return {"start": start_ms, "end": end_ms, "tip": "\n".join([*self._tooltip_headings[step], *lines])}

    @cached_property
    def _bands(self) -> list[_IncidentBand]:
        """The incidents, clipped to the axis and in order. Like ones that nearly touch are merged."""
        axis_range = TimeRange(to_unix_us(self.start), to_unix_us(self.end))
        periods_by_label: dict[tuple[Cause, str], list[TimeRange]] = {}
        for incident in self.incidents:
            period = TimeRange(to_unix_us(incident.start), to_unix_us(incident.end or self.end))
            visible_period = period.clip_to(axis_range)
            if visible_period.length_us:
                periods_by_label.setdefault((incident.cause, incident.headline), []).append(visible_period)
        max_gap_us = axis_range.length_us // _BAND_MERGE_DIVISOR
        return sorted(
            _IncidentBand(period.start_us // 1000, period.end_us // 1000, cause, headline)
            for (cause, headline), periods in periods_by_label.items()
            for period in merge_ranges(periods, max_gap_us)
        )

    @cached_property
    def _rollout_marks(self) -> list[tuple[int, str]]:
        """The time and the label of each rollout that began on the axis."""
        visible = [rollout for rollout in self.rollouts if self.start <= rollout.at <= self.end]
        return sorted((to_unix_ms(rollout.at), rollout.label) for rollout in visible)

    @property
    def _late_ms(self) -> int:
        return to_unix_ms(self.start + (self.end - self.start) * _LATE_BAND_RATIO)

    def _build_rollout_rows(self, with_labels: bool) -> list[DataRow]:
        has_names = with_labels and len(self._rollout_marks) <= _MAX_NAMED_ROLLOUTS
        return [
            {
                "at": at_ms,
                "late": at_ms > self._late_ms,
                "text": label if has_names else "",
                "dy": -_LABEL_LINE_PIXELS * index,
            }
            for index, (at_ms, label) in enumerate(self._rollout_marks)
        ]

    def _build_band_labels(self) -> list[DataRow]:
        has_room_for_names = len(self._bands) <= _MAX_NAMED_BANDS
        rows: list[DataRow] = []
        for index, band in enumerate(self._bands):
            is_late = band.start_ms > self._late_ms
            words = [CAUSE_SIGNS[band.cause]]
            if has_room_for_names:
                words.append(band.headline)
            if is_late:  # The text extends to the left, and the sign must stay on its band.
                words.reverse()
            row = {
                "at": band.end_ms if is_late else band.start_ms,
                "late": is_late,
                "color": CAUSE_COLORS[band.cause],
                "text": " ".join(words),
                "dy": _LABEL_LINE_PIXELS * index if has_room_for_names else 0,
            }
            rows.append(row)
        return rows

    def _place_ticks_us(self, start_us: int, end_us: int, step_us: int) -> list[int]:
        if step_us < HOUR_US:
            return list(range(ceil_to(start_us, step_us), end_us + 1, step_us))
        # Adding to a local datetime moves its wall clock, so the ticks stay round across daylight saving.
        midnight = datetime.combine(self.start.astimezone(self.zone), time.min, self.zone)
        offsets_us = range(0, end_us - start_us + 2 * DAY_US, step_us)
        ticks_us = {to_unix_us(midnight + timedelta(microseconds=offset_us)) for offset_us in offsets_us}
        return sorted(tick_us for tick_us in ticks_us if start_us <= tick_us <= end_us)

    def _format_tick(self, tick_us: int, step_us: int) -> str:
        """Labels a tick as precisely as the step needs. On an axis of hours, midnight shows the date."""
        moment = to_datetime(tick_us).astimezone(self.zone)
        if step_us >= _MIN_TICK_STEP_FOR_YEARS_US:
            return f"{moment:%Y-%m-%d}"
        if step_us >= DAY_US or (step_us >= HOUR_US and moment.time() == time.min):
            return f"{moment:%a %b %d}"
        if step_us >= MINUTE_US:
            return f"{moment:%H:%M}"
        if step_us >= SECOND_US:
            return f"{moment:%H:%M:%S}"
        return f"{moment:%H:%M:%S}.{moment.microsecond // 10_000:02}"


def encode_time(field: str) -> alt.X:
    """Puts a field of Unix milliseconds on the x axis that `TimeAxis.parameters` describes."""
    axis = alt.Axis(
        values=expression("ticks"),
        labelExpr="labels[indexof(ticks, datum.value)]",
        labelOverlap=True,
        labelSeparation=10,
        labelFlush=True,
        labelPadding=4,
        grid=False,
        # The title is the time zone. It goes in the corner, where it takes no height.
        titleX=-20,
        titleY=4,
        titleAlign="right",
    )
    scale = alt.Scale(domain=expression("time_range"), nice=False)
    return alt.X(field, type="quantitative", scale=scale, axis=axis)


def make_incident_layers() -> list[alt.Chart]:
    """Returns the layers of the incidents' bands, the strip that replaces many, the labels, and rollouts."""
    band_encoding = {
        "x": encode_time("start"),
        "x2": "end",
        "color": encode_row_color(),
        # The outline keeps an incident of a minute visible in a chart of a week.
        "stroke": alt.Stroke("color:N", scale=None),
    }
    bands = use_dataset("incidents").mark_rect(opacity=0.16, strokeWidth=1.5)
    strip = use_dataset("incident_strip").mark_rect(strokeWidth=1)
    label_placement: dict[str, Any] = {
        "align": expression("datum.late ? 'right' : 'left'"),
        "dx": expression("datum.late ? -3 : 3"),
        "dy": expression("datum.dy"),
        "fontWeight": "bold",
    }
    labels = use_dataset("incident_labels").mark_text(baseline="top", limit=190, **label_placement)
    rollout_lines = use_dataset("rollouts").mark_rule(
        color=GRAY, strokeWidth=1.5, strokeDash=list(DASH_PATTERNS[_ROLLOUT_DASH])
    )
    rollout_labels = use_dataset("rollouts").mark_text(
        color=GRAY, baseline="bottom", limit=260, **label_placement
    )
    return [
        bands.encode(**band_encoding),
        strip.encode(y=alt.value(0), y2=alt.value(4), **band_encoding),
        labels.encode(x=encode_time("at"), y=alt.value(2), text="text:N", color=encode_row_color()),
        rollout_lines.encode(x=encode_time("at")),
        rollout_labels.encode(x=encode_time("at"), y=alt.value(expression("height - 3")), text="text:N"),
    ]


def make_tooltip_layer() -> Any:
    """Returns a layer of invisible columns, each of which shows a tooltip for its step in time."""
    columns = use_dataset("tooltips").mark_rect(fill="transparent", clip=True)
    return columns.encode(x=encode_time("start"), x2="end", tooltip=TOOLTIP)
