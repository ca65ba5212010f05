"""Files of requests, read as `analyze` reads them."""

from typing import NamedTuple

from tailgauge.analysis.recording import analyze
from tailgauge.model.skips import Skip
from tailgauge.readers.files import read_file
from tailgauge.readers.payloads import Notice
from tailgauge.readers.smi_times import LogFacts
from tailgauge_agent.otlp.messages import Export, scalars, spans_of
from tests.support.payloads import read_spans


class Read(NamedTuple):
    exports: list
    skips: list
    notices: str

    @property
    def spans(self):
        return [span for one in self.exports for part in one.resource_spans for span in spans_of(part)]

    @property
    def requests(self):
        reader = read_spans(*self.exports)
        assert (reader.skips, reader.impossible_fields) == ([], {})
        return reader.requests()

    @property
    def deployments(self):
        return {one.name: one for one in analyze(self.requests, [], self.skips).deployments}

    @property
    def starts(self):
        return [round(span.start_time_unix_nano / 1e9, 4) for span in self.spans]

    def column(self, name):
        return [
            None if value != value else round(value, 6) for value in self.requests.frame[name].astype(float)
        ]

    def attribute(self, key):
        return [scalars(span.attributes).get(key) for span in self.spans]


def read(*paths, **facts):
    payloads = [payload for path in paths for payload in read_file(path, LogFacts(**facts))]
    exports, skips, notices = (
        [one for one in payloads if isinstance(one, kind)] for kind in (Export, Skip, Notice)
    )
    return Read(exports, skips, "\n".join(notice.text for notice in notices))


def saved(folder, content, name="run.txt"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name
