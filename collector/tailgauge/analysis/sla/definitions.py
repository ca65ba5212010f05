"""The glossary at the end of a report.

It is stored with each issued report, so that the report keeps saying how its own figures were computed.
"""

from tailgauge.model.sla import TermDefinition
from tailgauge.model.slo.objectives import SloPolicy
from tailgauge.model.units import format_percent


def list_definitions(policy: SloPolicy, for_tenant: bool, has_metrics: bool) -> list[TermDefinition]:
    """Returns the glossary, with the policy's minimum coverage filled in.

    `has_metrics` says that some of the report's figures come from engines' metrics.
    """
    tenant_note = " A tenant's part goes by its share of the output tokens." if for_tenant else ""
    meanings = {
        "TTFT": "Time to first token: from a request's arrival until its first token.",
        "Token gap": "The time between two tokens of a reply. Each pause counts alone.",
        "TPOT": "Time per output token: the mean of one request's token gaps. A mean hides single pauses, so"
        " it never meets an objective on token gaps.",
        "End to end": "From a request's arrival until its last token.",
        "Percentiles": "P99 is the value that 99% of successful requests stay within. They are accurate to"
        " 0.5%. A request belongs to the day on which it ended.",
        "Attainment": "Good requests over all that could be judged, counted singly and not by time slices."
        " A failed request is bad. For a tail ratio, a value is bad above the limit times the median of the"
        " whole range. Percentages are rounded down.",
        "Interval": "The 95% Clopper-Pearson interval of the attainment. It takes requests to be independent."
        " Slow ones come in clusters, so the true uncertainty is wider.",
        "Verdict": "Met or breached, by the attainment against the target. With too few requests, or without"
        " the figure that the objective is about, there is too little data, which does not count as met.",
        "Measured at": "The engine, a gateway or the client. An engine does not see the network, or requests"
        " that were refused or aborted, so it cannot show that a service was available.",
        "Error budget": "The bad requests that the target allows in the objective's own period, up to the end"
        " of this report. A changed objective starts a new budget.",
        "Coverage": "Requests recorded, over the engine's own count of those that it finished. Rejected"
        " and lost spans count against it. Below"
        f" {format_percent(policy.min_coverage_ratio)}, contractual verdicts and credits are withheld.",
        "Unmonitored time": "A pause in requests that is longer than normal, and in which neither"
        " an agent nor a canary showed the service to be idle. If the requests that it would usually hold"
        " could use up the error budget, the objective does not count as met.",
        "Exclusions": "Requests that ended in a maintenance window count toward no objective. Percentiles of"
        " deployments, incidents and energy include them.",
        "Incident": "A stretch in which a replica was slower than usual, or did not serve. Its slowdown is"
        " the time observed over that expected for its load. Own load means the service's total traffic."
        " In jitter, most tokens come on time, and now and then all requests stall.",
        "Service credit": "A share of the fee for this report's range, by the lowest tier that attainment"
        " fell below. Credits of different objectives are listed apart, and not added.",
        "Energy and cost": "Of the GPUs alone, idle time included, per million output tokens. Hosts and"
        f" cooling are left out.{tenant_note}",
    }
    if has_metrics:
        meanings |= {
            "Engine's metrics": "The engine's own counters and histograms. They count only where there are no"
            " spans, so no request counts twice. They name no tenant, and may count no failures.",
            "Bounds": "A histogram tells only which bucket a latency is in, so a figure such as 250 to 500 ms"
            " gives the least and the most that it can be. A verdict, a budget or a credit needs both bounds"
            " to agree. A limit on a bucket's edge gives exact counts.",
        }
    return [TermDefinition(term=term, meaning=meaning) for term, meaning in meanings.items()]
