"""An evidence bundle: one incident as a zip file that a provider can read, check and recompute."""

import hashlib
import io
import zipfile
from importlib.metadata import version

import numpy as np
import pandas as pd

from tailgauge.analysis.diagnosis import Study
from tailgauge.analysis.grid import quantile_known
from tailgauge.analysis.owners import Owners
from tailgauge.model import bundles
from tailgauge.model.bundles import Bundle, Gpu, Manifest, Peer, Sibling
from tailgauge.model.incidents import Incident
from tailgauge.model.samples import Series
from tailgauge.model.times import Range, to_datetime
from tailgauge.reports.raw_rows import sample_lines, span_lines


def gather(
    incident: Incident,
    study: Study,
    requests: pd.DataFrame,
    series: list[Series],
    peers: list[Peer],
    span: Range,
    now_us: int,
) -> Bundle:
    owners = Owners(study.replica, series)
    labels = {device.key.id: device.labels for device in owners.gpus}
    manifest = Manifest(
        made_by=f"tailgauge {version('tailgauge')}",
        made_at=to_datetime(now_us).replace(microsecond=0),
        pseudonyms=False,
        incident=incident,
        instance=next((host.labels["instance"] for host in owners.hosts if "instance" in host.labels), None),
        gpus=[
            Gpu(uuid=gpu, model=labels.get(gpu, {}).get("model"), driver=labels.get(gpu, {}).get("driver"))
            for gpu in sorted(owners.gpu_ids)
        ],
        clock_offset_seconds=_median_of_hosts(owners, "clock_offset_seconds"),
        clock_correction_seconds=_median_of_hosts(owners, "clock_correction_seconds"),
        rows_from=to_datetime(span.start_us),
        rows_to=to_datetime(span.end_us),
        replica=study.replica,
        baselines=list(study.baselines.values()),
        siblings=[Sibling.of(peer) for peer in peers],
    )
    return Bundle(manifest, requests, series)


def _median_of_hosts(owners: Owners, metric: str) -> float | None:
    values = [host.samples.values.get(metric, np.zeros(0)) for host in owners.hosts]
    median = quantile_known(np.concatenate([np.zeros(0), *values]))
    return None if np.isnan(median) else round(median, 4)


def pack(bundle: Bundle, page: str | None = None) -> bytes:
    files = {
        **({bundles.PAGE_FILE: page.encode()} if page else {}),
        bundles.MANIFEST_FILE: bundle.manifest.model_dump_json().encode(),
        bundles.SPANS_FILE: span_lines(bundle.manifest.replica, bundle.requests),
        bundles.SAMPLES_FILE: sample_lines(bundle.series),
    }
    sums = "".join(f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in files.items())
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in (files | {bundles.CHECKSUMS_FILE: sums.encode()}).items():
            member = zipfile.ZipInfo(name, bundle.manifest.made_at.timetuple()[:6])
            member.external_attr = 0o644 << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()
