"""Slack's incoming webhooks.

Slack has no escape for `*`, `_` or `:smile:`, so whatever may hold a name goes as `plain_text`.
"""

import html
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

from tailgauge.destinations import wording
from tailgauge.destinations.exchange import Reply, Request
from tailgauge.destinations.retries import Outcome, usual_outcome
from tailgauge.destinations.text import first_lines, fit, json_bytes, one_line, safe_link
from tailgauge.model.alerts import Alert, Announcement, Event, Message
from tailgauge_agent.errors import TailgaugeError

MAX_ALERTS = 10  # At four blocks each, within Slack's 50.
_HEADER_CHARACTERS = 150
_TEXT_CHARACTERS = 2000  # A field's limit. A section's is higher.
_EVIDENCE_LINES = 10  # A section's fields.
# A group must still be short enough to read on a phone.
_GROUPED_TEXT_CHARACTERS = 500
_GROUPED_EVIDENCE_LINES = 3

Block = dict[str, object]

_escape = partial(html.escape, quote=False)


def request(url: str, secret: str, message: Message, now: datetime) -> Request:
    if message.report:
        text, blocks = _report(message.report)
    else:
        text, blocks = _alerts(message.alerts, message.event)
    as_typed = {"mrkdwn": False, "parse": "none", "unfurl_links": False, "unfurl_media": False}
    return Request(url, json_bytes({"text": _fit(text, _TEXT_CHARACTERS), "blocks": blocks} | as_typed))


def outcome(reply: Reply) -> Outcome:
    usual = usual_outcome(reply)
    # A wrong URL may well lead to some page that answers 200.
    return "failed" if usual == "delivered" and reply.text.strip() not in ("ok", "") else usual


def _alerts(alerts: list[Alert], event: Event) -> tuple[str, list[Block]]:
    if not 1 <= len(alerts) <= MAX_ALERTS:
        raise TailgaugeError(f"a Slack message holds 1 to {MAX_ALERTS} alerts, not {len(alerts)}")
    alerts = sorted(alerts, key=lambda alert: -alert.severity.rank)
    heading = wording.heading(alerts[0], event)
    if len(alerts) == 1:
        blocks = _alert(alerts[0], event, _TEXT_CHARACTERS, _EVIDENCE_LINES)
        return f"{heading}\n{_answer(alerts[0], event)}", blocks
    state = {Event.RESOLVED: "resolved", Event.UPDATED: "corrected"}.get(event, "firing")
    tally = ", ".join(f"{count} {name}" for name, count in Counter(each.severity for each in alerts).items())
    overview = f"{len(alerts)} alerts {state}: {tally}"
    blocks = [_section(overview)]
    for alert in alerts:
        blocks += _alert(alert, event, _GROUPED_TEXT_CHARACTERS, _GROUPED_EVIDENCE_LINES)
    return f"{heading}\n{overview}", blocks


def _answer(alert: Alert, event: Event) -> str:
    return wording.ending(alert) if event is Event.RESOLVED else wording.cause(alert, event)


def _alert(alert: Alert, event: Event, limit: int, evidence_lines: int) -> list[Block]:
    figures = [f"Observed: {alert.observed}", f"Expected: {alert.expected}"]
    if event is Event.RESOLVED:
        figures.append(wording.cause(alert, event))
    evidence = [f"Evidence: {line}" for line in first_lines(alert.evidence, evidence_lines)]
    started = (
        f"{alert.severity.capitalize()}, started {alert.started_at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
    )
    return [
        _heading(wording.heading(alert, event), limit),
        _section(_answer(alert, event), figures, limit),
        _section(f"Next step: {alert.next_step}", evidence, limit),
        _footer(alert.link, "Open in tailgauge", started),
    ]


def _report(report: Announcement) -> tuple[str, list[Block]]:
    title = wording.report_title(report)
    notes = [f"Revised: {report.revision_note}"] if report.revision_note else []
    issued = f"Issued {report.made_at.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
    blocks = [
        _heading(title, _TEXT_CHARACTERS),
        _section(report.headline or title, notes),
        _footer(report.link, "Open the report", issued),
    ]
    return f"{title}\n{report.headline}", blocks


def _heading(text: str, limit: int) -> Block:
    text = one_line(text)
    # Small type is better than losing the end, which may be the part that says what is wrong.
    if _fit(text, _HEADER_CHARACTERS) != _fit(text, limit):
        return _section(text, limit=limit)
    return {"type": "header", "text": _plain(text, _HEADER_CHARACTERS)}


def _section(text: str, fields: Sequence[str] = (), limit: int = _TEXT_CHARACTERS) -> Block:
    block: Block = {"type": "section", "text": _plain(text, limit)}
    if fields:
        block["fields"] = [_plain(field, limit) for field in fields]
    return block


def _footer(link: str | None, label: str, when: str) -> Block:
    url = safe_link(link)
    text = f"<{_escape(url)}|{label}> · {when}" if url else when
    return {"type": "context", "elements": [{"type": "mrkdwn", "text": text, "verbatim": True}]}


def _plain(text: str, limit: int) -> Block:
    return {"type": "plain_text", "text": _fit(text, limit), "emoji": False}


def _fit(text: str, limit: int) -> str:
    # An emoji may count as two characters.
    return fit(text, limit, "utf-16-le", _escape)
