import base64
import re

import pytest

from tailgauge.cli.config_check import run_check

MARK = "q7Zx9Kp2"
SLACK_URL = f"https://hooks.slack.com/services/T0/B0/{MARK}"
SIGNING_SECRET = f"whsec_{MARK * 4}"
WITH_PASSWORD = f"https://me:{MARK}@ops.example/hook"


def destination(kind, keys):
    return f'destination = [{{ name = "a", kind = "{kind}", {keys} }}]'


def whsec(size):
    return f"whsec_{base64.b64encode(bytes(size)).decode()}"


WEBHOOK = destination("webhook", 'url = "http://127.0.0.1/a", secret = { env = "SECRET" }')
MANAGER = destination("alertmanager", 'url = "http://127.0.0.1", token = { env = "SECRET" }')


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_found_beside_the_config_and_stripped(load, path, encoding):
    (path.parent / "key").write_text(f" {MARK}\r\n", encoding)

    (pagerduty,) = load(destination("pagerduty", 'routing_key = { file = "key" }')).destinations

    assert pagerduty.secret.get_secret_value() == MARK
    assert pagerduty.url.get_secret_value() == "https://events.pagerduty.com/v2/enqueue"
    assert MARK not in repr(pagerduty)


def test_a_webhook_takes_several_secrets_while_they_rotate(load, monkeypatch):
    monkeypatch.setenv("SECRET", f"{whsec(24)}\n\t{whsec(64).rstrip('=')}\n")

    assert load(WEBHOOK).destinations[0].secret.get_secret_value() == f"{whsec(24)} {whsec(64)}"


@pytest.mark.parametrize("end", ["", "/", "/api/v2/alerts", "/api/v2/alerts/"])
def test_alertmanagers_url_becomes_its_base(load, monkeypatch, end):
    monkeypatch.setenv("URL", f"{WITH_PASSWORD}{end}")

    (manager,) = load(destination("alertmanager", 'url = { env = "URL" }')).destinations

    assert (manager.url.get_secret_value(), manager.secret) == (WITH_PASSWORD, None)


@pytest.mark.parametrize(
    ("text", "secret", "words"),
    [
        (WEBHOOK, None, "not set"),
        (WEBHOOK, " ", "empty"),
        (WEBHOOK, whsec(23), "openssl rand"),
        (WEBHOOK, whsec(65), "openssl rand"),
        (WEBHOOK, f"{SIGNING_SECRET} {MARK * 4}", "openssl rand"),
        (WEBHOOK, f"{SIGNING_SECRET}é", "openssl rand"),
        (MANAGER, f"{MARK}\nHost: other", "line break"),
        (MANAGER, f"Bearer {MARK}", 'no "Bearer"'),
        (destination("slack", 'url = { env = "SECRET" }'), MARK, "http or https"),
    ],
)
def test_an_unfit_secret_is_a_mistake_only_when_it_is_read(load, mistakes, monkeypatch, text, secret, words):
    monkeypatch.delenv("SECRET", raising=False)
    if secret:
        monkeypatch.setenv("SECRET", secret)

    (mistake,) = mistakes(text)

    assert words in mistake.text
    assert MARK not in mistake.text
    assert len(load(text, with_secrets=False).destinations) == 1


@pytest.mark.parametrize(
    "text",
    [
        destination("slack", f'url = "https://chat.example/{MARK}"'),
        destination("alertmanager", f'url = "{WITH_PASSWORD}"'),
        destination("alertmanager", f'url = "http://127.0.0.1", token = "{MARK}"'),
        destination("pagerduty", f'routing_key = "{MARK}"'),
        destination("webhook", f'url = "http://127.0.0.1", secret = "{SIGNING_SECRET}"'),
        destination("webhook", f'url = "{SLACK_URL}", secret = {{ env = "A" }}'),
        f'heartbeat.url = "{WITH_PASSWORD}"',
    ],
)
def test_a_literal_secret_is_a_mistake_even_when_secrets_are_skipped(mistakes, text):
    (mistake,) = mistakes(text, with_secrets=False)

    assert '{ env = "NAME" } or { file = "path" }' in mistake.text
    assert MARK not in mistake.text


def check(path, capsys, text, with_secrets):
    path.write_text(text)
    code = run_check(path, with_secrets)
    return code, "".join(capsys.readouterr())


@pytest.mark.parametrize("secret", [SLACK_URL, SIGNING_SECRET, WITH_PASSWORD])
def test_a_secret_in_the_place_of_any_value_is_not_repeated(path, capsys, full_example, secret):
    lines = [line for line in full_example.splitlines() if line and line[0] != "#"]
    # All of one key at a time, as a bad kind hides the keys that depend on it.
    keys = {"kind|preset|to", "name", "env|file", r"(?!(kind|preset|name|env|file)\b)\w+"}
    for key in keys:
        text = re.sub(rf'\b({key}) = ("[^"]*"|[\w.:-]+|\["[^]]*])', rf'\1 = "{secret}"', "\n".join(lines))
        for with_secrets in (True, False):
            assert secret in text
            assert MARK not in check(path, capsys, text, with_secrets)[1]


@pytest.mark.parametrize(
    "text",
    [
        destination("pagerduty", f'routing_key = {{ env = "{MARK * 4}" }}'),
        destination("pagerduty", f'routing_key = {{ file = "{MARK * 4}" }}'),
        destination("pagerduty", f"routing_key = {{ {MARK} = 1 }}"),
        f'destination = [{{ name = "{MARK * 4}", kind = "alertmanager", url = "http://127.0.0.1" }}]',
        f'objective = [{{ name = "{SLACK_URL}", preset = "chat" }}]',
        f'route = [{{ to = "{MARK}", match = {{ severity = "{MARK}", "{SLACK_URL}" = 1 }} }}]',
        f'server.dashboard_url = "{WITH_PASSWORD}"',
        f"{SIGNING_SECRET} = 1",
        f"secret = {SIGNING_SECRET}",
        f'url = "{SLACK_URL}',
        f'["{SLACK_URL}"]\n["{SLACK_URL}"]',
        f"a = {{ {MARK} = 1, {MARK} = 2 }}",
    ],
)
def test_a_secret_pasted_elsewhere_is_a_mistake_and_is_not_repeated(path, capsys, text):
    code, output = check(path, capsys, text, with_secrets=True)

    assert code == 2
    assert MARK not in output
