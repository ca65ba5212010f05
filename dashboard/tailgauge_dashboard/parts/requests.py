"""Tables of single requests."""

from collections.abc import Sequence

from tailgauge.charts.colours import RED
from tailgauge.model.captions import status_label
from tailgauge.model.names import place_of
from tailgauge.model.pages.requests import RequestRow
from tailgauge.model.requests import Outcome
from tailgauge.model.units import UNKNOWN, format_seconds
from tailgauge_dashboard.parts.cards import simulated_badge
from tailgauge_dashboard.parts.markup import Html, badge, link, tag
from tailgauge_dashboard.parts.tables import Column, table
from tailgauge_dashboard.parts.view import NO_RANGE, View

_ID_CHARACTERS = 22


def request_table(
    name: str, rows: Sequence[RequestRow], view: View, placed: bool = False, numbered: bool = False
) -> Html:
    def title(one: RequestRow) -> Html:
        given = one.request_id or one.trace_id
        short = given if len(given) <= _ID_CHARACTERS else f"{given[: _ID_CHARACTERS - 1]}…"
        address = view.address.to("request", {"id": one.trace_id, "span": one.span_key} | NO_RANGE)
        failure = badge(status_label(one.outcome, one.failure), RED) if Outcome(one.outcome).failed else ""
        number = f"#{rows.index(one) + 1} " if numbered else ""
        return tag("div", number, link(short, address, title=given), " ", failure)

    def tokens(one: RequestRow) -> str:
        return " / ".join(
            UNKNOWN if count is None else f"{count:,}" for count in (one.prompt_tokens, one.output_tokens)
        )

    where = Column[RequestRow](
        "Where",
        lambda one: tag("div", place_of(one.deployment, one.replica), " ", simulated_badge(one.simulated)),
    )
    columns: list[Column[RequestRow]] = [
        Column("Request", title),
        *[where] * placed,
        *[Column[RequestRow]("Tenant", lambda one: one.tenant or "")] * any(one.tenant for one in rows),
        Column("Ended", lambda one: view.time(one.end)),
        Column("TTFT", lambda one: format_seconds(one.ttft_seconds), True),
        Column("TPOT", lambda one: format_seconds(one.tpot_seconds), True),
        Column("End to end", lambda one: format_seconds(one.e2e_seconds), True),
        Column("Tokens in / out", tokens, True),
    ]
    return table(name, rows, columns, lambda one: one.model_dump(exclude={"span_key"}))
