"""What a sweep and a canary both do first, and how both judge."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tailgauge.analysis.certification import judge_level
from tailgauge.analysis.certified_terms import choose_objectives, named_deployment
from tailgauge.cli.certifying_flags import Flags
from tailgauge.model.certificates import Level, Load, Measurement, Settings
from tailgauge.model.names import clean_name
from tailgauge.probe.endpoint import endpoint_of
from tailgauge.probe.preflight import Target
from tailgauge.probe.session import Session, open_session
from tailgauge.readers.results.certificate import level_export
from tailgauge.readers.spans import SpanReader


@dataclass(frozen=True)
class Prepared:
    session: Session
    target: Target
    settings: Settings
    is_named: bool  # The deployment's name is the user's, and not just the model's.
    notes: list[str]

    def judge(self, name: str, load: Load, measured: Measurement) -> Level:
        settings, spans = self.settings, SpanReader()
        spans.read(level_export(settings.deployment, settings.model, name, measured.calls))
        requests = spans.requests()
        return judge_level(name, load, measured, requests, settings.objectives, settings.tolerance_seconds)


@contextmanager
def prepared(flags: Flags, streams: int = 1) -> Iterator[Prepared | None]:
    """None if it was stopped before the endpoint had answered."""
    endpoint = endpoint_of(flags.endpoint, flags.api, flags.key_env, os.environ)
    written, lengths = flags.objectives(), flags.lengths()
    named = named_deployment(written, flags.deployment)
    with open_session(endpoint, flags.seconds("timeout"), flags.seconds("max_time"), streams) as session:
        if not (target := session.prepare(flags.model, *max(lengths, key=sum))):
            yield None
            return
        model = clean_name(target.model)
        deployment = clean_name(named or model)
        chosen = choose_objectives(written, deployment, model, flags.tenant, (one for one, _ in lengths))
        settings = Settings(
            url=endpoint.shown,
            api=endpoint.api,
            model=model,
            deployment=deployment,
            trace=clean_name(flags.trace.name) if flags.trace else None,
            ignore_eos=target.dialect.ignore_eos,
            kernel_timestamps=target.kernel_timestamps,
            timeout_seconds=flags.seconds("timeout"),
            tolerance_seconds=flags.seconds("tolerance"),
            objectives=chosen.objectives,
        )
        yield Prepared(session, target, settings, named is not None, [*chosen.notes, *target.notes])
