"""A collector with a config file, on a clock that the test moves. Nothing runs unless it is called."""

import base64
import threading
from datetime import datetime

from tailgauge.model.times import SECOND_US
from tailgauge.service.compliance import Compliance
from tailgauge.service.ingest import Ingest
from tailgauge.service.live_config import LiveConfig
from tailgauge.service.metrics import Metrics
from tailgauge.service.reporting import Wanted
from tailgauge.service.standings import standings
from tailgauge.service.worker import Worker
from tailgauge.store import outbox
from tests.support.payloads import T0, export

SECRET = "whsec_" + base64.b64encode(b"a secret of thirty-two bytes ...").decode()
DASHBOARD = "https://dash.example"
FAILED = {"status": {"code": 2}}

FIRST_TOKEN = """
[[objective]]
name = "first-token"
kind = "latency"
metric = "ttft"
limit = "1s"
"""


def unix(text):
    return int(datetime.fromisoformat(text).timestamp())


def webhook(url, name="hook"):
    return (
        f'[[destination]]\nname = "{name}"\nkind = "webhook"\nurl = "{url}"\nsecret = {{ file = "secret" }}\n'
    )


def write_config(folder, text):
    (folder / "secret").write_text(SECRET)
    (folder / "tailgauge.toml").write_text(text)
    return folder / "tailgauge.toml"


def told(receiver, name=None):
    """The event and the alert, for each alert in the webhooks that were accepted."""
    bodies = [request.json() for request in receiver.requests if request.status == 200]
    pairs = [(body["type"], alert) for body in bodies for alert in body["data"].get("alerts", [])]
    return [(event, alert) for event, alert in pairs if name in (None, alert["name"])]


def events(receiver, name=None):
    return [event.removeprefix("alert.") for event, _ in told(receiver, name)]


class Watch:
    def __init__(self, database, folder, text, now=T0):
        self.database, self.now, self._folder = database, now, folder
        self.metrics = Metrics()
        self.ingest = Ingest(database, self.metrics)
        self.worker = Worker(database, self.metrics, self.now_us)
        self.ingest.clock_us = self.now_us
        config = LiveConfig(None if text is None else write_config(folder, text))
        self.compliance = Compliance(database, self.ingest, self.worker, self.metrics, config, DASHBOARD)
        config.record(database, self.now_us())

    def now_us(self):
        return round(self.now * SECOND_US)

    def configure(self, text):
        write_config(self._folder, text)
        self.run("reloading", "reloading")

    def send(self, spans, **resource):
        self.ingest.traces(export(spans, {key.replace("_", "."): value for key, value in resource.items()}))

    def play(self, nodes, second):
        self.now = T0 + second
        for node in nodes:
            spans, samples = node.advance(self.now)
            self.ingest.samples(samples)
            self.ingest.traces(spans)
        self.analyse()
        self.run("incidents", "silence")

    def analyse(self):
        while not self.worker.work(threading.Event()):
            pass

    def step(self, word):
        """Runs the chore with this word in its name once, and says whether it finished."""
        [chore] = [one for one in self.compliance.chores if word in one.name]
        return chore.once()

    def run(self, *words):
        """The chores with these words in their names, in that order, and then the deliveries."""
        for word in words:
            while not self.step(word):
                pass
        self.deliver()

    def deliver(self):
        for destination in self.compliance.config.current.destinations:
            while not self.compliance.couriers.deliver(destination.name, self.now_us()):
                pass

    def firing(self):
        return [alert for alert in self.compliance.alerts().alerts if not alert.resolved_at]

    def log(self):
        with self.database.snapshot() as connection:
            return outbox.load_deliveries(connection, 100)[::-1]

    def standings(self, objective):
        return [
            one for one in standings(self.database, self.now_us()).objectives if one.objective == objective
        ]

    def report(self, **wanted):
        return self.compliance.reporter.report(Wanted(**wanted), self.now_us())
