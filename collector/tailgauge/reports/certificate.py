"""The certificate as one HTML file, which needs no network and runs no script."""

import base64
from collections.abc import Iterator

import jinja2

from tailgauge.charts.colours import VERDICT_COLOURS
from tailgauge.model import certificate_captions as captions
from tailgauge.model.certificates import Certificate
from tailgauge.model.units import UNKNOWN, format_duration, format_seconds
from tailgauge.reports.certificate_charts import figures
from tailgauge.reports.svg import to_svgs

_TEMPLATES = jinja2.Environment(
    loader=jinja2.ChoiceLoader(
        [jinja2.PackageLoader("tailgauge.reports"), jinja2.PackageLoader("tailgauge.reports.sla")]
    ),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "base64": lambda text: base64.b64encode(text.encode()).decode(),
    "seconds": format_seconds,
    "rate": captions.rate_label,
    "share": lambda ratio: UNKNOWN if ratio is None else f"{ratio:.0%}",
}


def to_html(certificate: Certificate) -> bytes:
    drawn = figures(certificate)
    for figure, svg in zip(drawn, to_svgs([figure.spec for figure in drawn]), strict=True):
        figure.svg = svg
    page = _TEMPLATES.get_template("certificate.html").render(
        certificate=certificate,
        settings=certificate.settings,
        facts=dict(_facts(certificate)),
        figures=drawn,
        captions=captions,
        colours=VERDICT_COLOURS,
        simulated=False,  # The report's style sheet asks.
    )
    return page.encode()


def _facts(certificate: Certificate) -> Iterator[tuple[str, str]]:
    settings = certificate.settings
    loads = [*(level.load for level in certificate.levels), *certificate.not_run]
    yield "Endpoint", settings.url
    yield "Model", settings.model
    took = format_duration((certificate.end - certificate.start).total_seconds())
    yield "Measured", f"{certificate.start:%Y-%m-%d %H:%M} UTC, for {took}"
    if settings.trace:
        yield "Load", f"The arrivals and lengths of {settings.trace}"
        return
    yield "Load", "Streams that each ask again at once" if loads[0].concurrency else "Poisson arrivals"
    lengths = sorted({load.prompt_tokens or 0 for load in loads})
    yield "Prompts", f"{' / '.join(f'{one:,}' for one in lengths)} tokens"
    yield "Replies", f"{'' if settings.ignore_eos else 'Up to '}{loads[0].output_tokens:,} tokens"
