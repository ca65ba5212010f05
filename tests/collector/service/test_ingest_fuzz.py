"""Damaged batches, as far as Postgres. A 503 for one would hold up its agent's spool for ever."""

import json

import pytest

from tailgauge.model.runs import RUN_MEDIA_TYPE, Run
from tailgauge_agent.otlp.from_json import export_from_json
from tailgauge_agent.otlp.over_http import JSON, PROTOBUF
from tests.collector.readers.test_fuzz import DOCUMENTS
from tests.support.compliance import FIRST_TOKEN
from tests.support.fuzzing import damaged, fuzz, quick_and_long, spoiled
from tests.support.specimens import SAMPLES, SPANS


@quick_and_long(15, 200)
def test_a_damaged_batch_is_taken_or_refused_for_good_and_what_is_taken_can_be_analysed(collector, rounds):
    def attempt(chance):
        path, kind, sound = chance.choice(
            [("traces", JSON, SPANS), ("traces", PROTOBUF, SPANS), ("samples", JSON, SAMPLES)]
        )
        # New ids and names, or it would be passed over as a duplicate.
        text = json.dumps(sound).replace('Id": "0000', f'Id": "{chance.randrange(2**16):04x}')
        fresh = json.loads(text.replace("gpu-07", f"gpu-{chance.randrange(3)}"))
        if kind == PROTOBUF:
            body = damaged(export_from_json(fresh).SerializeToString(), chance)
        else:
            body = json.dumps(spoiled(fresh, chance)).encode()
            body = damaged(body, chance) if chance.random() < 0.2 else body
        response = collector.http.post(f"/v1/{path}", content=body, headers={"Content-Type": kind})
        assert response.status_code in (200, 400), response.text
        return response.is_success

    assert fuzz(rounds, attempt) > rounds / 3
    collector.work()
    assert collector.summary()["deployments"]


@pytest.mark.long
def test_a_damaged_upload_is_refused_or_can_be_shown_and_compared(pages):
    http = pages(FIRST_TOKEN).http

    def attempt(chance):
        body = json.dumps(spoiled(DOCUMENTS[chance.choice(list(DOCUMENTS))], chance))
        stored = http.post(
            "/api/internal/runs?name=a", content=body, headers={"Content-Type": RUN_MEDIA_TYPE}
        )
        assert stored.status_code in (200, 400), stored.text
        if stored.is_success:
            run = stored.json()["id"]
            Run.model_validate_json(http.get(f"/api/internal/runs/{run}").content)
            assert http.get(f"/api/internal/comparison?a=run:{run}:1&b=run:{run}:1").status_code < 500
        return stored.is_success

    assert fuzz(300, attempt) > 75
