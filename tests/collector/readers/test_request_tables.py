import gzip
import random
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from tailgauge.readers.results.table import TOTALS
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.protocol import TPOT_KEY
from tests.support.results import read, saved

START = datetime(2026, 12, 21, 14, tzinfo=UTC)
T0 = START.timestamp()
HEADER = "start_time,ttft_ms,e2e_ms,output_tokens,status\n"
ROWS = "2026-12-21T14:00:00Z,41.27,1241.27,1201,200\n2026-12-21T14:00:05Z,,,,429\n"
PLAIN = HEADER + ROWS
FORMS = {
    "plain": PLAIN,
    "gzipped": gzip.compress(PLAIN.encode()),
    "excel": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": PLAIN.replace("\n", "\r"),
    "unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "no last break": PLAIN.strip(),
    "titles and totals": f"sep=,\nTTFT\nA test,,,,\n,,,,\n{HEADER}\n{ROWS},,,,\nTotal,41.27,1241.27,1201,\n",
    "joined files": HEADER + ROWS.replace("200\n", f"200\n{HEADER}"),
    "row of units": "Start,TTFT,Latency,OSL,Status\n,ms,ms,,\n" + ROWS,
    "german": "Start;TTFT (ms);E2E [ms];Output Tokens;Status\n"
    "21.12.2026 14:00:00;41,27;1.241,27;1.201;OK\n21.12.2026 14:00:05;;;;Too Many Requests\n",
    "french": "date;time;ttft_s;e2e_ms;output_tokens;error\n"
    "21/12/2026;14:00:00;0,04127;1\u202f241,27;1\u00a0201;\n21/12/2026;14:00:05;-;-;-;429\n",
    "american": "Timestamp,Time to First Token,Response Time,completionTokens,HTTP Status\n"
    '12/21/26 2:00:00 PM,41.27 ms,"1,241.27 ms","1,201",200\n12/21/26 2:00:05 PM,#N/A,n/a,refused,429\n',
    "end and tpot": "end_unix_ms,ttft_us,TPOT (ms/token),tokens_out,success,status_code\n"
    f"{T0 * 1000 + 1241.27},41270,1,1201,TRUE,200.0\n{int(T0) + 5}000,0,0,0,FALSE,429.0\n",
    "start and end": "start,end,ttft_s,output_tokens,error\n"
    f"{T0},{T0 + 1.24127},.04127,1201\n{T0 + 5},,,,HTTP 429\n",
    "prompts": "prompt,"
    + HEADER
    + '"two\n""lines"", of it",'
    + ROWS.replace("200\n", f"200\n{'x' * 200_000},"),
}


def table(tmp_path, content, **facts):
    return read(saved(tmp_path, content, "load.csv"), **{"zone": UTC} | facts)


@pytest.mark.parametrize("form", FORMS)
def test_each_way_to_save_a_sheet_gives_the_same_requests(tmp_path, form):
    result = table(tmp_path, FORMS[form])
    frame = result.requests.frame

    figures = frame.loc[0, ["ttft_seconds", "e2e_seconds", "tpot_seconds", "output_tokens"]]
    assert list(figures) == pytest.approx([0.04127, 1.24127, 0.001, 1201], rel=1e-5)
    assert result.starts == [T0, T0 + 5]
    assert result.attribute("error.type") == [None, "429"]
    assert ({skip.reason for skip in result.skips} - {TOTALS}, result.notices) == (set(), "")


@pytest.mark.parametrize(
    "cell",
    [
        *("2026-12-21 15:00:00.5000000", "2026/12/21 15:00:00,5", "2026-12-21T09:00:00.5-05:00"),
        *("2026-12-21 14:00:00.5 UTC", "21-Dec-2026 15:00:00.5", "Dec 21, 2026 3:00:00.5 PM"),
        *("Mon Dec 21 2026 16:00:00.5 GMT+0200", "46377.625005787", "1797861600.5", "1797861600500000000"),
    ],
)
def test_times_in_each_spelling(tmp_path, cell):
    assert table(tmp_path, f"time;ttft_ms\n{cell};41\n", zone=ZoneInfo("Europe/Berlin")).starts == [T0 + 0.5]


def test_a_later_row_settles_what_an_earlier_one_means(tmp_path):
    result = table(tmp_path, "time;ttft_s\n01/02/2026 10:00;1,234\n13/02/2026 10:00;0,5")

    assert result.starts[0] == datetime(2026, 2, 1, 10, tzinfo=UTC).timestamp()
    assert result.column("ttft_seconds") == [1.234, 0.5]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (
            "TTFT,status\n41,ok\n",
            "line 2: '41' in column 'TTFT' has no unit; name the column 'ttft_ms' or 'ttft_s'",
        ),
        ("latency\n41 ms\n42\n", "line 3: '42' in column 'latency' has no unit"),
        ("ttft_ms,itl_ms\n41,20\n", "'itl_ms' means another thing in each tool.*name it 'tpot_ms'"),
        (
            "time,ttft_ms\n01/02/2026 10:00,41\n",
            "line 2: '01/02/2026 10:00' in column 'time' may have the day or",
        ),
        (
            "id;ttft_ms\na;950\nb;1.234\n",
            "line 3: '1.234' in column 'ttft_ms' may be 1234 or 1 and a fraction",
        ),
        ('ttft_ms,id\n"1,234",a\n', "may be 1234 or"),
        ("ttft_ms,status\n41,1\n", "'1' in column 'status' may be a success or a failure"),
        ("time,ttft_ms\n0.5,41\n", "name its unit, as in 'start_s'"),
        ("time,ttft_ms\n17:04.0,41\n", "'17:04.0' in column 'time' is not a time such as"),
        ("time,ttft_ms\n14:00:00,41\n2026-12-21 14:00:01,41\n", "only some of its times have a date"),
        (HEADER, "a header and no request$"),
        ("Metric,avg,p50,p99\nTime to First Token (ms),1,2,3\n", "AIPerf's summary.*profile_export.jsonl"),
        ("Start Time,End Time,TTFT median,TTFT p99\n1797861600,1797861660,4,5\n", "statistics of whole runs"),
    ],
)
def test_what_has_two_readings_or_none_is_an_error_that_names_the_mend(tmp_path, content, words):
    with pytest.raises(TailgaugeError, match=words):
        table(tmp_path, content)


def test_itl_is_passed_over_where_tpot_can_be_worked_out(tmp_path):
    result = table(tmp_path, "ttft_s,e2e_s,output_tokens,inter_token_latency_s\n1,3,5,0.6\n")

    assert result.column("tpot_seconds") == [0.5]
    assert "'inter_token_latency_s' means another thing" in result.notices


def test_tpot_without_a_count_of_tokens_goes_on_the_span_as_it_is(tmp_path):
    assert table(tmp_path, "ttft_ms,tpot_ms\n41,20\n").attribute(TPOT_KEY) == [0.02]


@pytest.mark.parametrize(
    ("header", "cells", "kinds"),
    [
        ("status", "ok|Completed|error|Timed out|cancelled|499|503", "||failed|timeout|aborted|aborted|503"),
        ("error", "|none|0|a private prompt|Rate limit reached|502", "|||failed|rate_limited|502"),
        ("status_code,success", "200,yes|200,no|0,", "|failed|failed"),
    ],
)
def test_outcomes(tmp_path, header, cells, kinds):
    result = table(tmp_path, f"ttft_ms,{header}\n" + "".join(f"41,{cell}\n" for cell in cells.split("|")))

    assert [kind or "" for kind in result.attribute("error.type")] == kinds.split("|")


def test_a_table_that_cannot_show_failures_does_not_claim_none(tmp_path):
    summary = table(tmp_path, "ttft_ms\n41\n41\n-1\n0\n").deployments["load"]

    assert (summary.requests, summary.errors, summary.ttft_seconds.count) == (4, None, 2)


def test_rows_go_to_their_deployment_or_else_their_model(tmp_path):
    content = "tenant,model,deployment,id,ttft_ms\nMax,llama,chat,r1,41\nMax,llama,,r2,42\nacme,,,r3,43\n"
    result = table(tmp_path, content)

    assert set(result.deployments) == {"chat", "llama", "load"}
    assert result.attribute("tailgauge.tenant") == ["Max", "Max", "acme"]
    assert list(result.requests.frame["request_id"]) == ["r1", "r2", "r3"]
    assert set(table(tmp_path, content, deployment="all").deployments) == {"all"}


@pytest.mark.parametrize("times", [("23:59:59", "00:00:01.5"), ("7 s", "9500 ms")])
def test_times_without_a_date_keep_their_distance(tmp_path, times):
    content = "time,ttft_ms\n" + "".join(f"{time},41\n" for time in times)

    assert table(tmp_path, content, start=START).starts == [T0, T0 + 2.5]
    assert "file's own time" in table(tmp_path, content).notices


def test_times_that_a_sheet_rounded_give_no_e2e(tmp_path):
    result = table(tmp_path, "start,end,ttft_ms\n2026-12-21 14:00,2026-12-21 14:00,410\n")

    assert (result.column("ttft_seconds"), result.column("e2e_seconds")) == ([0.41], [None])
    assert "rounded too far" in result.notices


@pytest.mark.parametrize(
    "damage",
    [
        "2026-12-21T14:00:09Z,41,12",
        "2026-12-21T14:00:09Z,41,1200,30,2",
        '"2026-12',
        "2026-12-21T14:00:09Z,4\n",
    ],
)
def test_a_cut_off_last_line_costs_only_that_line(tmp_path, damage):
    result = table(tmp_path, PLAIN + damage)

    assert len(result.spans) == 2
    assert [skip.subject.partition("load.csv ")[2][:7] for skip in result.skips] == ["line 4:"]


@pytest.mark.parametrize(
    ("heading", "whole", "cut"),
    [("e2e_ms", "4321.5", "43"), ("model", "llama", "lla"), ("tenant", "acme", "")],
)
def test_a_file_cut_inside_its_last_cell_gives_no_wrong_request(tmp_path, heading, whole, cut):
    rows = f"ttft_ms,{heading}\n" + "".join(f"{20 + row},{whole}\n" for row in range(12))

    damaged, sound = (table(tmp_path, f"{rows}35,{last}") for last in (cut, whole))

    assert len(damaged.spans) == 12 and "line 14: the file ends inside" in damaged.skips[0].subject
    assert (len(sound.spans), sound.skips) == (13, [])
    assert f"its {heading!r} was taken to be whole" in sound.notices


def test_a_gzip_stream_cut_inside_a_number_gives_no_wrong_number(tmp_path):
    result = table(tmp_path, gzip.compress(b"ttft_ms\n4100\n4200\n", compresslevel=0)[:-11])

    assert result.column("ttft_seconds") == [4.1]
    assert "cut short" in result.skips[0].subject


def test_an_open_quote_does_not_swallow_the_rows_below_and_no_text_is_quoted(tmp_path):
    result = table(tmp_path, f'{HEADER}"oops,1,2,3,200\na private prompt,1,2,3,200\n{ROWS}')

    assert (len(result.spans), len(result.skips)) == (2, 2)
    assert "private" not in str(result.skips)


def test_a_log_that_grew_adds_its_new_rows_and_another_log_adds_all_of_its_own(tmp_path):
    first, second = ROWS.splitlines(keepends=True)
    logs = [HEADER + first, PLAIN, HEADER + first.replace("41.27", "50") + second]
    paths = [saved(tmp_path, log, f"{number}.csv") for number, log in enumerate(logs)]

    assert len(read(*paths[:2], deployment="chat").requests.frame) == 2
    assert len(read(*paths, deployment="chat").requests.frame) == 4


def test_odd_cells_never_crash_the_reader(tmp_path):
    chance, readable = random.Random(6), 0
    odd = [
        "",
        "-5",
        "1e999",
        "9" * 400,
        "²",
        "1.2.3",
        "\0",
        "31/31/2026 25:61",
        "may 1 99",
        "0001-01-01",
        '"',
        "5 h",
    ]
    for _ in range(300):
        rows = [
            [chance.choice(odd) if chance.random() < 0.15 else cell for cell in row.split(",")]
            for row in ROWS.split()
        ]
        try:
            readable += bool(table(tmp_path, HEADER + "\n".join(map(",".join, rows))).exports)
        except TailgaugeError as error:
            assert "load.csv" in str(error)

    assert readable > 200
