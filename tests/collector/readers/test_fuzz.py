"""A damaged file is read, as far as it can be, or refused in words."""

import gzip
import hashlib
import json
from datetime import UTC

import pytest

from tailgauge.analysis.joins import joined
from tailgauge.analysis.recording import analyze
from tailgauge.model.bundles import CHECKSUMS_FILE, MANIFEST_FILE, SAMPLES_FILE, SPANS_FILE
from tailgauge.model.certificates import CERTIFICATE_KEY
from tailgauge.readers.bundles import is_bundle, read_bundle
from tailgauge.readers.files import read_file
from tailgauge.readers.recordings import gathered
from tailgauge.readers.smi_times import LogFacts
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.otlp.from_json import export_from_json
from tests.collector.readers.test_benchmark_results import LEVEL, LLMPERF, OLD_LEVEL, VLLM, aiperf
from tests.collector.readers.test_request_tables import FORMS
from tests.collector.readers.test_smi import DMON, QUERY
from tests.support.fuzzing import damaged, fuzz, quick_and_long, spoiled
from tests.support.payloads import T0
from tests.support.results import saved
from tests.support.specimens import SAMPLES, SPANS, bundle_files, zipped

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CALL = {"start_unix_ns": T0 * 10**9, "e2e_seconds": 1, "ttft_seconds": 0.5, "gaps_seconds": [0.2, 0.3]}
CALLS = [CALL | {"output_tokens": 3, "request_id": "r", "error": None, "http_status": 200}]
CERTIFIED = {"name": "8", "cut_off": False, "unfinished": 0, "client": {"kept_up": True}, "calls": CALLS}
DOCUMENTS = {
    "otlp json": SPANS,
    "samples": SAMPLES,
    "vllm": VLLM | {"start_times": [1.0, 2.0], "max_concurrency": 2},
    "guidellm": {"benchmarks": [LEVEL, OLD_LEVEL]},
    "aiperf": aiperf(),
    "llmperf": LLMPERF,
    "certificate": {CERTIFICATE_KEY: 1, "settings": {"model": "m", "deployment": "d"}, "levels": [CERTIFIED]},
}
PROTOBUF = export_from_json(SPANS).SerializeToString()
CONTENTS = {
    "otlp protobuf": [PROTOBUF, (len(PROTOBUF).to_bytes(4) + PROTOBUF) * 2],
    "nvidia-smi": [QUERY.encode(), DMON.encode()],
    "csv": [one if isinstance(one, bytes) else one.encode() for one in FORMS.values()],
}


@quick_and_long(15, 600)
@pytest.mark.parametrize("kind", [*DOCUMENTS, *CONTENTS])
def test_a_damaged_file_is_read_or_refused_by_its_name(tmp_path, kind, rounds):
    def attempt(chance):
        if kind in CONTENTS:
            content = damaged(chance.choice(CONTENTS[kind]), chance)
        else:
            content = json.dumps(spoiled(DOCUMENTS[kind], chance), indent=chance.choice([None, 1])).encode()
            content = damaged(content, chance) if chance.random() < 0.2 else content
        path = saved(
            tmp_path, damaged(gzip.compress(content, mtime=0), chance) if chance.random() < 0.05 else content
        )
        try:
            requests, series, skips, _ = gathered(read_file(path, LogFacts(zone=UTC)))
        except TailgaugeError as error:
            assert path.name in str(error)
            return False
        if rounds > 100 and chance.random() < 0.05:  # It takes far longer than reading.
            analyze(joined(requests), series, skips).model_dump_json()
        return len(requests.frame) or series

    assert fuzz(rounds, attempt) > rounds / 50


@quick_and_long(20, 600)
def test_a_damaged_or_edited_bundle_is_read_or_refused(tmp_path, rounds):
    sound = bundle_files()

    def attempt(chance):
        files, name = (
            dict(sound),
            chance.choice([MANIFEST_FILE, MANIFEST_FILE, SPANS_FILE, SAMPLES_FILE, None, None]),
        )
        if name:
            files[name] = json.dumps(spoiled(json.loads(files[name]), chance)).encode()
        sums = "".join(f"{hashlib.sha256(one).hexdigest()}  {key}\n" for key, one in files.items())
        packed = zipped(files | {CHECKSUMS_FILE: sums.encode()})
        if not name:  # The directory at its end is what the zip module trusts most.
            packed = (
                packed[:-300] + damaged(packed[-300:], chance)
                if chance.random() < 0.7
                else damaged(packed, chance)
            )
        is_bundle(path := saved(tmp_path, packed))
        try:
            manifest, requests, series = read_bundle(path)
        except TailgaugeError as error:
            assert path.name in str(error)
            return False
        return rounds < 100 or analyze(requests, series, [], manifest).model_dump_json()

    assert fuzz(rounds, attempt) >= rounds / 10


@pytest.mark.parametrize(
    "changes", [{6: 99}, {9: 8, 46: 255}, {-4: 128}], ids=["later version", "name not in UTF-8", "offset"]
)
def test_damage_to_a_zips_directory_is_called_damage(tmp_path, changes):
    packed = bytearray(zipped({MANIFEST_FILE: b"{}"}))
    for offset, byte in changes.items():
        packed[offset if offset < 0 else packed.index(b"PK\1\2") + offset] = byte

    is_bundle(saved(tmp_path, bytes(packed)))
    with pytest.raises(TailgaugeError, match="damaged or cut short"):
        read_bundle(bytes(packed))
