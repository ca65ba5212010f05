"""No request to any route gets a 5xx. With a sound database, a 503 means a refused statement."""

import json
from urllib.parse import quote

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.collector.service.test_runs import benchmark
from tests.support.compliance import FIRST_TOKEN
from tests.support.fuzzing import ODD_TEXTS, ODD_VALUES, SEED
from tests.support.payloads import T0, at
from tests.support.scenes import troubled_node

# What exists, so that one odd value gets past the look-up of the others.
QUERY = {"name": "chat", "deployment": "chat", "id": "1", "a": "run:1", "b": "deployment:chat"}
BODIES = {
    "/api/v1/baselines": {"action": "unpin", "deployment": "chat", "replica": None},
    "/api/v1/alerts/test": {"destination": None},
    "/api/v1/silences": {"match": {"deployment": "chat"}, "end": at(9000), "comment": ""},
    "/api/v1/reports": {"week": "2026-W38", "tenant": None},
    "/api/v1/holds": {"holds": [{"kind": "requests", "name": "chat", "start": at(0), "end": at(60)}]},
    "/api/v1/retention/releases": {"ids": ["requests-2026-09-21"]},
    "/api/internal/notes": {"incident": 1, "text": "Asked them to stop."},
    "/api/internal/sessions": {"lifetime_seconds": 60},
    "/api/internal/sessions/end": {"id": "unknown"},
}
TEXTS = [*ODD_TEXTS, str(2**63), "-" + "9" * 30, "run:1:0", "run:²", "9999d", "9" * 30 + "h", "Etc"]
TEXTS += ["0001-W01", "9999-12", "0001-01-01", "9999-12-31", "0001-01-01T00:00:00Z", "9999-12-31T00:00:00Z"]
VALUES = [*TEXTS, *(one for one in ODD_VALUES if one not in TEXTS)]


@pytest.fixture
def api(pages):
    """A collector with an incident and a run. It has no destination, so nothing is sent anywhere."""
    watch = pages(FIRST_TOKEN, now=T0 + 150)
    watch.play([troubled_node(start=100, gpu_share_lost=0.5)], 150)
    headers = {"Content-Type": "application/octet-stream"}
    watch.http.post("/api/internal/runs?name=a", content=benchmark(1), headers=headers).raise_for_status()
    watch.http.get("/api/v1/incidents/1").raise_for_status()
    return watch.http


def operations(schema):
    """Deletions last, so that the others have something to find."""
    found = [(verb, path, one) for path, verbs in schema["paths"].items() for verb, one in verbs.items()]
    return sorted(found, key=lambda one: one[0] == "delete")


def with_one_changed(value, odd):
    if isinstance(value, dict):
        yield from ({**value, key: one} for key in value for one in with_one_changed(value[key], odd))
        yield from [{**value, odd: "x"}] if isinstance(odd, str) else []
    elif isinstance(value, list):
        yield from ([one] for one in with_one_changed(value[0], odd))
    else:
        yield odd


def odd_requests(schema, texts, values):
    for verb, path, operation in operations(schema):
        parameters = operation.get("parameters", [])
        needed = {one["name"]: QUERY.get(one["name"], "1") for one in parameters if one["required"]}
        for name in (one["name"] for one in parameters):
            for text in texts:
                # A range needs both of its ends.
                ends = {"from": at(0), "to": at(150)} if name in ("from", "to") else {}
                given = {
                    key: quote(one, "", errors="surrogatepass")
                    for key, one in (needed | ends | {name: text}).items()
                }
                yield verb, f"{path.format_map(given)}?{'&'.join(map('='.join, given.items()))}", None
        if "requestBody" in operation:
            for body in (one for odd in values for one in with_one_changed(BODIES[path], odd)):
                yield verb, path, json.dumps(body)


def assert_odd_requests_are_answered(api, requests):
    failures, statuses = [], set()
    for verb, address, body in requests:
        headers = {"Content-Type": "application/json", "Connection": "close"}  # A 500 ends its connection.
        response = api.request(verb, address, content=body, headers=headers)
        statuses.add(response.status_code)
        if response.is_server_error or (response.is_client_error and not response.json()["error"]):
            failures.append(f"{verb} {address:.150} {body or '':.150}: {response.text:.100}")

    assert not failures, "\n".join(failures)
    assert statuses >= {200, 400, 404}


def assert_generated_requests_are_answered(api, document, rounds, modes):
    schema, tried = schemathesis.openapi.from_dict(document), set()
    for verb, path, _ in operations(document):
        operation = schema[path][verb.upper()]

        @seed(SEED)
        @settings(max_examples=rounds, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(st.one_of(operation.as_strategy(generation_mode=mode) for mode in modes))
        def attempt(case):
            response = case.call(base_url=str(api.base_url), allow_redirects=False)
            assert response.status_code < 500, f"{case.as_curl_command()}: {response.text}"
            tried.add(case.operation.label)

        attempt()

    assert len(tried) == len(operations(document)) > 35


@pytest.mark.long
def test_no_route_fails_on_a_nul_byte_or_on_what_schemathesis_makes_up(pages):
    api = pages(FIRST_TOKEN).http
    document = api.get("/openapi.json").json()

    assert_odd_requests_are_answered(api, odd_requests(document, ["\0"], ["\0", "\ud800", 2**63]))
    assert_generated_requests_are_answered(api, document, 3, [GenerationMode.POSITIVE])


@pytest.mark.long
@pytest.mark.parametrize("part", range(6))
def test_an_odd_value_in_any_parameter_or_field_is_answered_or_refused_in_words(api, part):
    document = api.get("/openapi.json").json()

    assert_odd_requests_are_answered(api, odd_requests(document, TEXTS[part::6], VALUES[part::6]))


@pytest.mark.long
def test_schemathesis_gets_no_server_error(api):
    assert_generated_requests_are_answered(api, api.get("/openapi.json").json(), 25, list(GenerationMode))
