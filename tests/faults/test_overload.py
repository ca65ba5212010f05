"""Far more than a collector can take, over HTTP and gRPC at once."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.faults.audit import assert_whole
from tests.faults.senders import REFUSED, TAKEN, over_grpc, over_http
from tests.faults.traffic import last_week, lately
from tests.support.payloads import export, other_span
from tests.support.programs import eventually

pytestmark = pytest.mark.long


def megabytes(collector, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{collector.pid}/status").read_text())[1]) // 1024


# Each ceiling is about half of what is sent at once.
@pytest.mark.parametrize(
    ("span_megabytes", "prompt_megabytes", "at_once", "most_growth_megabytes"),
    [(4, 0, 300, 600), (20, 0, 96, 950), (20, 40, 48, 1450)],
)
def test_it_refuses_what_does_not_fit_and_keeps_what_it_took(
    rig, senders, span_megabytes, prompt_megabytes, at_once, most_growth_megabytes
):
    [collector] = rig.start()
    batches = [last_week(), *lately()]
    with_spans = [one for one in batches if one.spans][:at_once]
    flood = [(with_spans[n % len(with_spans)], (over_http, over_grpc)[n // 2 % 2]) for n in range(at_once)]
    senders.send(one for one in batches if one not in with_spans)
    prompt = export([other_span("log", {"prompt": "x" * prompt_megabytes * 2**20})]).SerializeToString()
    before = megabytes(collector, "VmRSS")

    def send(batch, transport):
        # Protobuf messages join end to end. 20 MB of spans is near the most that a batch may hold.
        body = batch.body * (span_megabytes * 2**20 // len(batch.body)) + prompt
        return transport(collector, batch._replace(body=body))

    with ThreadPoolExecutor(at_once) as threads:
        # However fast the machine, nothing gets through until both ways in have refused something.
        with rig.holding(rig.LAST_WRITE):
            futures = [(threads.submit(send, *one), *one) for one in flood]

            def refusing():
                return {way for one, _, way in futures if one.done() and one.result() == REFUSED}

            eventually(lambda: len(refusing()) == 2 and collector.metric("tailgauge_ingest_overloaded_total"))
        answers = [(future.result(), batch) for future, batch, _ in futures]

    peak = megabytes(collector, "VmHWM")
    print(f"{before} MB before, {peak} MB at the peak, {sum(one == TAKEN for one, _ in answers)} taken")
    assert {answer for answer, _ in answers} <= {TAKEN, REFUSED}
    assert peak - before < most_growth_megabytes
    taken = [batch for answer, batch in answers if answer == TAKEN]
    senders.send(one for one in with_spans if one not in taken)
    assert_whole(rig, [*taken, *senders.acknowledged])
