"""Whether an analysis of an evidence bundle's rows bears out the incident that it was made for."""

from collections.abc import Sequence

from tailgauge.model.incidents import Incident


def counterpart(stated: Incident, found: Sequence[Incident]) -> Incident | None:
    return next(
        (
            one
            for one in found
            if (one.cause, one.replica) == (stated.cause, stated.replica)
            and (one.end is None or one.end > stated.start)
            and (stated.end is None or one.start < stated.end)
        ),
        None,
    )


def recomputation(stated: Incident, found: Sequence[Incident]) -> str:
    same = counterpart(stated, found)
    if same is None:
        return f"Recomputed from its rows, the bundle does NOT give its finding of {stated.cause.value}."
    if same.culprit != stated.culprit:
        return "Recomputed from its rows, the bundle gives the same cause but NOT the same culprit."
    figures = (
        f", with a slowdown of {same.slowdown:.2f}× (stated: {stated.slowdown:.2f}×)"
        if same.slowdown and stated.slowdown
        else ""
    )
    return f"Recomputed from its rows, the bundle gives the same finding: {same.cause.value}{figures}."
