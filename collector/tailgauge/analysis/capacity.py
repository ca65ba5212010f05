"""The highest load that meets the objectives, and where throughput stops growing."""

from collections.abc import Sequence
from itertools import takewhile

from tailgauge.model.certificates import Capacity, Level, Load
from tailgauge.model.standings import Verdict

_LEAST_GROWTH_RATIO = 0.1


def capacities(levels: Sequence[Level]) -> list[Capacity]:
    """`levels` rise in load for each prompt length."""
    found = []
    for prompt_tokens in dict.fromkeys(level.load.prompt_tokens for level in levels):
        own = [level for level in levels if level.load.prompt_tokens == prompt_tokens]
        met = list(takewhile(lambda level: level.verdict is Verdict.MET, own))
        knee, growth = _saturation(own)
        if len(met) == len(own):
            limit = f"The objectives are met up to {met[-1].load.label}, the highest load tried."
        else:
            beyond = own[len(met)]
            outcome = "they are breached" if beyond.verdict is Verdict.BREACHED else "there is no verdict"
            limit = (
                f"The objectives are met up to {met[-1].load.label}; at {beyond.load.label} {outcome}."
                if met
                else f"No load is shown to meet the objectives: at {beyond.load.label} {outcome}."
            )
        found.append(
            Capacity(
                prompt_tokens=prompt_tokens,
                highest_met=met[-1].load if met else None,
                saturates_at=knee,
                summary=f"{limit} {growth}".strip(),
            )
        )
    return found


def _saturation(levels: Sequence[Level]) -> tuple[Load | None, str]:
    """The lowest load whose throughput no higher one clearly beats."""
    sound = [one for one in levels if one.client.held_load and not one.cut_off]
    in_tokens = all(one.output_tokens_per_second is not None for one in sound)
    rates = [
        (one.load, one.output_tokens_per_second if in_tokens else one.requests_per_second) for one in sound
    ]
    known = [(load, rate) for load, rate in rates if rate is not None]
    for place, (load, rate) in enumerate(known[:-1]):
        # Between loads that are close, less growth is to be had.
        if rate and all(
            later < rate * (1 + min(_LEAST_GROWTH_RATIO, (higher.amount / load.amount - 1) / 2))
            for higher, later in known[place + 1 :]
        ):
            amount = f"{rate:,.0f} tokens/s" if in_tokens else f"{rate:,.2f} requests/s"
            return load, f"Throughput stops growing at {load.label}, with {amount}."
    is_growing = len(known) > 1 and known[-1][1]
    return None, f"Throughput still grows at {known[-1][0].label}." if is_growing else ""
