"""Whose requests go uncounted when a span is rejected, or when an agent or a tap reports a loss."""

from tailgauge.model.requests import Vantage, span_key
from tailgauge.model.skips import Loss, Skip
from tailgauge.readers.fields import Fields
from tailgauge.readers.resources import Sender, name_in
from tailgauge_agent import protocol
from tailgauge_agent.loss_reports import LOST_COUNT_KEY, LOST_SPAN
from tailgauge_agent.otlp.messages import Span

LOST_ON_THE_WAY = "request whose span an agent or a tap lost"

_MAX_REPORTED_REQUESTS = 10**8  # In one sender's minute. It keeps a wild count within the column's range.


def attribute_rejected_span(span: Span, sender: Sender) -> Loss | None:
    """Returns whose request a rejected span was, or None if it is of a kind that holds no request."""
    if span.name in (protocol.GAPS_SPAN, LOST_SPAN):
        return None
    tenant = name_in(Fields(span.attributes), protocol.TENANT_KEY) or sender.tenant
    is_engines_own = span.name == protocol.VLLM_REQUEST_SPAN
    return Loss(sender.replica.deployment, tenant, Vantage.ENGINE if is_engines_own else _vantage_of(sender))


def read_loss_report(span: Span, fields: Fields, sender: Sender, end_unix_us: int | None) -> Skip:
    """Turns a `LOST_SPAN` into a skip that stands for all the requests that it counts."""
    requests = min(fields.count(LOST_COUNT_KEY) or 0, _MAX_REPORTED_REQUESTS)
    report_id = span_key(span.trace_id, span.span_id)
    loss = Loss(sender.replica.deployment, sender.tenant, _vantage_of(sender), requests, report_id)
    return Skip(LOST_ON_THE_WAY, f"span {span.span_id.hex()}", end_unix_us, faulty=False, loss=loss)


def _vantage_of(sender: Sender) -> Vantage | None:
    declared = (sender.resource.text(protocol.VANTAGE_KEY) or "").lower()
    return next((vantage for vantage in Vantage if vantage == declared), None)
