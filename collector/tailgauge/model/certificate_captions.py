"""Words on a certificate that the terminal and its page share."""

from tailgauge.model.certificates import Capacity, Certificate, Level
from tailgauge.model.standings import Verdict
from tailgauge.model.units import UNKNOWN, counted, format_seconds

METRICS = {
    "ttft_seconds": "TTFT",
    "token_gap_seconds": "Token gap",
    "tpot_seconds": "TPOT",
    "e2e_seconds": "End to end",
}


def rate_label(rate: float | None) -> str:
    if rate is None:
        return UNKNOWN
    return f"{rate:,.{0 if rate >= 100 or not rate else 1 if rate >= 10 else 2 if rate >= 0.1 else 3}f}"


def capacity_sentence(certificate: Certificate, capacity: Capacity) -> str:
    has_others = len(certificate.capacities) > 1
    return (
        f"Prompts of {capacity.prompt_tokens:,} tokens: {capacity.summary}"
        if has_others
        else capacity.summary
    )


def level_facts(level: Level) -> str:
    failed = f"{level.failures:,} failed ({level.errors_label})" if level.errors else "none failed"
    sentences = [
        f"{counted(level.requests, 'request')} in {format_seconds(level.seconds)}; {failed}.",
        f"Throughput {rate_label(level.output_tokens_per_second)} tokens/s and"
        f" {rate_label(level.requests_per_second)} requests/s;"
        f" goodput {rate_label(level.goodput_per_second)}/s.",
    ]
    if level.mean_prompt_tokens and level.mean_output_tokens and level.tokens_per_chunk:
        sentences.append(
            f"On average {level.mean_prompt_tokens:,.0f} tokens in and {level.mean_output_tokens:,.0f} out,"
            f" {level.tokens_per_chunk:.2f} a chunk."
        )
    return " ".join(sentences)


def headline(certificate: Certificate) -> str:
    if certificate.verdict is Verdict.MET:
        return "Met at every level"
    if len(certificate.capacities) == 1 and (highest := certificate.capacities[0].highest_met):
        beyond = "breached above" if certificate.verdict is Verdict.BREACHED else "no verdict above"
        return f"Met up to {highest.label}, {beyond}"
    return certificate.verdict.label.capitalize()
