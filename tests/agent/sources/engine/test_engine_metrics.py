"""Finding each engine's Prometheus endpoint, and converting its series into tailgauge's metrics."""

from collections import Counter, defaultdict
from itertools import pairwise

import pytest
from starlette.responses import PlainTextResponse

from tailgauge_agent.config import EngineRule
from tailgauge_agent.shared.engines.metrics import EngineMetricsConverter
from tailgauge_agent.shared.engines.series import ENGINE_SERIES_NAMES, split_by_rank
from tailgauge_agent.sources.engine.endpoints import EngineEndpoint
from tailgauge_agent.sources.prometheus import MetricsPageParser, PrometheusScraper, ScrapeError
from tests.support.payloads import CAPTURE_SAMPLES, json_lines
from tests.support.prerequisites import find_outside_data
from tests.support.programs import serving_app

NO_LONG_GAPS = {"long_gaps_per_second": 0, "long_gap_excess_seconds_per_second": 0}


def convert_pages(*pages):
    """Returns the metrics from each page, as if they were scraped two seconds apart. "; " separates lines."""
    converter = EngineMetricsConverter()
    parser = MetricsPageParser(ENGINE_SERIES_NAMES)
    return [
        converter.convert(split_by_rank(parser.parse(page.replace("; ", "\n").encode()))[None], 2 * number)
        for number, page in enumerate(pages, 1)
    ]


def convert_real_scrapes():
    """Returns the time and the metrics of each scrape that was recorded from a real vLLM."""
    converter = EngineMetricsConverter()
    parser = MetricsPageParser(ENGINE_SERIES_NAMES)
    return [
        (
            scrape["time"],
            converter.convert(split_by_rank(parser.parse(scrape["text"].encode()))[None], scrape["time"]),
        )
        for scrape in json_lines(find_outside_data("vllm-cpu/metrics.jsonl.gz"))
    ]


@pytest.mark.parametrize(
    ("page", "values"),
    [
        (
            "vllm:num_requests_running 3; vllm:num_requests_waiting 1; vllm:num_requests_waiting_by_reason 9;"
            " vllm:kv_cache_usage_perc 0.5; vllm:gpu_cache_usage_perc 0.5; vllm:num_preemptions_total {n};"
            " vllm:generation_tokens_total {n}0; vllm:prompt_tokens_total {n}00;"
            " vllm:prefix_cache_queries_total {n}00; vllm:prefix_cache_hits_total {n}0;"
            " vllm:gpu_prefix_cache_hits_total {n}0",
            {"requests_running": 3, "requests_waiting": 1, "kv_cache_ratio": 0.5, "preemptions_per_second": 1}
            | {
                "output_tokens_per_second": 10,
                "prefill_tokens_per_second": 90,
                "prompt_tokens_per_second": 100,
                "prefix_cache_hit_ratio": 0.1,
            },
        ),
        (
            "vllm:gpu_cache_usage_perc 0.5; vllm:gpu_prefix_cache_queries_total {n}0;"
            " vllm:gpu_prefix_cache_hits_total {n}",
            {"kv_cache_ratio": 0.5, "prefix_cache_hit_ratio": 0.1},
        ),
        (
            "vllm:gpu_prefix_cache_hit_rate 0.3; vllm:prompt_tokens_total {n}",
            {"prefix_cache_hit_ratio": 0.3, "prompt_tokens_per_second": 1},
        ),
        (
            'sglang:num_running_reqs{{priority=""}} 10; sglang:num_running_reqs{{priority="1"}} 7;'
            ' sglang:num_running_reqs{{priority="2"}} 3',
            {"requests_running": 10},
        ),
        (
            'sglang:num_running_reqs{{tp_rank="0"}} 3; sglang:num_running_reqs{{tp_rank="1"}} 3;'
            " sglang:token_usage 0.2;"
            " sglang:prompt_tokens_total {n}0; sglang:cached_tokens_total {n}; sglang:cache_hit_rate 0.9",
            {
                "requests_running": 3,
                "kv_cache_ratio": 0.2,
                "prefix_cache_hit_ratio": 0.1,
                "prefill_tokens_per_second": 9,
                "prompt_tokens_per_second": 10,
            },
        ),
        (
            "trtllm_num_requests_running 2; trtllm_kv_cache_reused_blocks_total {n};"
            " trtllm_kv_cache_missed_blocks_total {n}",
            {"requests_running": 2, "prefix_cache_hit_ratio": 0.5},
        ),
        (
            "llamacpp:requests_processing 1; llamacpp:prompt_tokens_total {n}0;"
            " llamacpp:tokens_predicted_total {n}",
            {
                "requests_running": 1,
                "prefill_tokens_per_second": 10,
                "prompt_tokens_per_second": 10,
                "output_tokens_per_second": 1,
            },
        ),
        ('nv_inference_pending_request_count{{model="a}} \\" b"}} 5 1790000000000', {"requests_waiting": 5}),
        (
            "vllm:num_requests_running NaN; vllm:num_requests_waiting x; vllm:kv_cache_usage_perc 0.5",
            {"kv_cache_ratio": 0.5},
        ),
    ],
    ids=[
        "vllm",
        "vllm 0.9",
        "vllm 0.6",
        "priorities",
        "sglang",
        "tensorrt",
        "llama.cpp",
        "triton",
        "damaged",
    ],
)
def test_each_engines_series_give_the_same_metrics(page, values):
    # The counters in a page are multiples of {n}, so that they rise from the first scrape to the second.
    assert convert_pages(page.format(n=2), page.format(n=4))[1] == values


def format_step_tokens(labels="", **tokens_by_mode):
    return "; ".join(
        f'sglang:realtime_tokens_total{{{{{labels}mode="{mode}"}}}} {tokens}'
        for mode, tokens in tokens_by_mode.items()
    )


SGLANG_TOTALS = (
    "sglang:generation_tokens_total {n}000; sglang:prompt_tokens_total {n}000;"
    " sglang:cached_tokens_total {n}00; sglang:time_to_first_token_seconds_count {n}"
)
VLLM_PROMPTS = "vllm:prompt_tokens_total {n}00; vllm:prefix_cache_hits_total {n}0"
TENSORRT_TOTALS = "trtllm_generation_tokens_total {n}0; trtllm_prompt_tokens_total {n}00"
TENSORRT_BLOCKS = "trtllm_kv_cache_reused_blocks_total 7; trtllm_kv_cache_missed_blocks_total {n}"
# Each has a page, and the output tokens, the computed prompt tokens and the hit ratio that it shows.
TOKEN_CASES = {
    "sglang": (
        f"{SGLANG_TOTALS}; "
        + format_step_tokens(decode="{n}0", prefill_compute="{n}00", prefill_cache="{n}00"),
        (11, 100, 0.5),
    ),
    "sglang before a hit": (format_step_tokens(decode="{n}0", prefill_compute="{n}00"), (10, 100, 0)),
    "sglang decode leg": (f"{SGLANG_TOTALS}; {format_step_tokens(decode='{n}0')}", (11, 0, None)),
    "sglang prefill leg": (f"{SGLANG_TOTALS}; {format_step_tokens(prefill_compute='{n}0')}", (1000, 10, 0)),
    "sglang with only totals": (SGLANG_TOTALS, (1000, 900, 0.1)),
    "vllm decode leg": (
        f'{VLLM_PROMPTS}; vllm:prompt_tokens_by_source_total{{{{source="local_compute"}}}} {{n}};'
        ' vllm:prompt_tokens_by_source_total{{source="external_kv_transfer"}} {n}{n}',
        (None, 1, None),
    ),
    "older vllm decode leg": (
        f"{VLLM_PROMPTS}; vllm:external_prefix_cache_hits_total {{n}}{{n}}",
        (None, 79, None),
    ),
    "tensorrt": (f"{TENSORRT_TOTALS}; {TENSORRT_BLOCKS}; trtllm_prefill_batch_tokens_sum {{n}}", (10, 1, 0)),
    "tensorrt with only totals": (
        f"{TENSORRT_TOTALS}; trtllm_prompt_cached_tokens_total {{n}}0",
        (10, 90, 0.1),
    ),
    "tensorrt with uncounted hits": (f"{TENSORRT_TOTALS}; {TENSORRT_BLOCKS}", (10, None, 0)),
}


@pytest.mark.parametrize(("page", "expected"), TOKEN_CASES.values(), ids=TOKEN_CASES)
def test_tokens_come_from_the_most_timely_counters_that_the_release_has(page, expected):
    metrics = convert_pages(page.format(n=2), page.format(n=4))[1]

    names = ("output_tokens_per_second", "prefill_tokens_per_second", "prefix_cache_hit_ratio")
    assert tuple(map(metrics.get, names)) == expected


def test_eight_attention_ranks_with_priorities_count_each_request_and_token_once():
    lines = [SGLANG_TOTALS]
    for tp_rank in range(16):
        labels = f'dp_rank="{tp_rank // 2}",tp_rank="{tp_rank}",'
        lines.append(format_step_tokens(f'{labels}priority="",', decode="{n}0", prefill_compute="{n}00"))
        for priority, running in (("", 10), ("1", 7), ("2", 3)):
            lines.append(f'sglang:num_running_reqs{{{{{labels}priority="{priority}"}}}} {running}')
    converters = defaultdict(EngineMetricsConverter)

    for second in (2, 4):
        page = "; ".join(lines).format(n=second).replace("; ", "\n").encode()
        totals = Counter()
        for rank, samples in split_by_rank(MetricsPageParser(ENGINE_SERIES_NAMES).parse(page)).items():
            totals.update(converters[rank].convert(samples, second))

    assert +totals == {
        "requests_running": 80,
        "output_tokens_per_second": 81,
        "prefill_tokens_per_second": 800,
        "prompt_tokens_per_second": 800,
        "first_tokens_per_second": 1,
    }


@pytest.mark.parametrize(
    ("flags", "acceptance", "has_long_gaps", "is_live"),
    [
        (["--stream-interval", "1"], 0, True, True),
        (["--stream-interval=8"], 0, False, True),
        (["--speculative-algorithm", "EAGLE"], 0, False, True),
        (["--config", "server.yaml"], 2.5, False, True),
        (["--enable-mixed-chunk"], 0, True, False),
    ],
)
def test_sglangs_series_are_left_out_where_its_settings_make_them_wrong(
    proc, monkeypatch, flags, acceptance, has_long_gaps, is_live
):
    page = (
        f"sglang:generation_tokens_total 5; {format_step_tokens(decode='{n}')};"
        f" sglang:spec_accept_length {acceptance};"
        ' sglang:inter_token_latency_seconds_bucket{{le="0.01"}} {n}00;'
        ' sglang:inter_token_latency_seconds_bucket{{le="+Inf"}} {n}00'
    )
    pages = (page.format(n=n).replace("; ", "\n").encode() for n in (1, 2))
    monkeypatch.setattr(
        PrometheusScraper,
        "get",
        lambda scraper, target: (200, next(pages)) if target == "/metrics" else (404, b""),
    )
    proc.rules = [EngineRule(port=30000, metrics_url="http://127.0.0.1:30000/metrics")]
    proc.add_process(100, "python3", arguments=["python3", "-m", "sglang.launch_server", *flags])
    endpoint = EngineEndpoint(proc.find_engines()[0], proc.procfs)
    endpoint.read(1000)

    [reading] = endpoint.read(1000)

    assert ("long_gaps_per_second" in reading.values) == has_long_gaps
    assert (reading.values["output_tokens_per_second"] > 0) == is_live


def format_histogram(name, seconds, count):
    return f'{name}_bucket{{le="+Inf"}} {count}; {name}_sum {seconds}; {name}_count {count}; {name}_created 9'


@pytest.mark.parametrize(
    ("gap_histogram", "other_histograms"),
    [
        ("vllm:inter_token_latency_seconds", ["vllm:request_time_per_output_token_seconds"]),
        ("vllm:inter_token_latency_seconds", ["vllm:time_per_output_token_seconds"]),
        ("vllm:time_per_output_token_seconds", []),
        ("sglang:inter_token_latency_seconds", ["sglang:request_time_per_output_token_seconds"]),
    ],
)
def test_token_gaps_come_from_one_histograms_sum_and_count(gap_histogram, other_histograms):
    pages = []
    for scrape in (1, 2):
        lines = [format_histogram(gap_histogram, 6 * scrape, 300 * scrape)]
        lines += [format_histogram(name, scrape, scrape) for name in other_histograms]
        pages.append("; ".join(lines))

    assert convert_pages(*pages) == [
        {},
        {"requests_decoding": 3, "token_gaps_per_second": 150} | NO_LONG_GAPS,
    ]


def format_buckets(*cumulative_counts):
    edges = ("0.025", "0.05", "0.1", "+Inf")
    lines = [
        f'vllm:inter_token_latency_seconds_bucket{{le="{edge}"}} {count}'
        for edge, count in zip(edges, cumulative_counts, strict=True)
    ]
    return "; ".join(sorted(lines))


def test_long_gaps_come_from_the_increases_of_the_buckets():
    counts = [(0, 0, 900, 900), (90, 92, 998, 998), (90, 92, 998, 998), (180, 182, 1088, 1088), (5, 5, 9, 9)]

    assert convert_pages(*(format_buckets(*scrape_counts) for scrape_counts in counts)) == [
        {},
        {
            "long_gaps_per_second": 3,
            "long_gap_excess_seconds_per_second": pytest.approx(3 * (0.075 - 0.0125)),
        },
        {},  # No gap has ended.
        NO_LONG_GAPS,
        {},  # The engine's counters were reset.
    ]


VLLM_DRAFTS = "vllm:spec_decode_num_drafts_total {n}0; vllm:spec_decode_num_accepted_tokens_total {n}{n}"


@pytest.mark.parametrize(
    ("page", "tokens_per_step"),
    [
        (VLLM_DRAFTS, 2.1),
        (f"{VLLM_DRAFTS}; vllm:inter_token_latency_seconds_count {{n}}00", 1.11),
        (VLLM_DRAFTS.format(n=7), None),
        ("vllm:inter_token_latency_seconds_count {n}; vllm:generation_tokens_total {n}", None),
        ("sglang:spec_accept_length 2.5; sglang:num_running_reqs 3", 2.5),
        ("sglang:spec_accept_length 2.5; sglang:num_running_reqs 0", None),
        ("sglang:spec_accept_length 0; sglang:num_running_reqs 3", None),
        ("trtllm_spec_decode_acceptance_length 1.8", 1.8),
    ],
    ids=[
        "vllm",
        "steps without drafts",
        "vllm idle",
        "vllm off",
        "sglang",
        "sglang idle",
        "sglang off",
        "trt",
    ],
)
def test_tokens_per_step_is_known_only_while_the_engine_speculates(page, tokens_per_step):
    metrics = convert_pages(page.format(n=2), page.format(n=4))[1]

    assert metrics.get("tokens_per_step") == pytest.approx(tokens_per_step)


@pytest.mark.parametrize(
    ("page", "series"),
    [
        ('vllm:num_requests_running{engine="3"} 4', [("100:500", None, {"requests_running": 4})]),
        (
            'vllm:num_requests_running{engine="0"} 3; vllm:num_requests_running{engine="1"} 4;'
            ' vllm:cache_config_info{block_size="16"} 1',
            [("100:500/0", "0", {"requests_running": 3}), ("100:500/1", "1", {"requests_running": 4})],
        ),
        (
            'sglang:num_running_reqs{dp_rank="0",tp_rank="0"} 3;'
            ' sglang:num_running_reqs{dp_rank="0",tp_rank="1"} 3;'
            ' sglang:num_running_reqs{dp_rank="1",tp_rank="2"} 4;'
            ' sglang:num_running_reqs{dp_rank="1",tp_rank="3"} 4;'
            " sglang:num_requests_total 9",
            [
                ("100:500/0", "0", {"requests_running": 3}),
                ("100:500/1", "1", {"requests_running": 4}),
                ("100:500", None, {"requests_finished_per_second": 0}),
            ],
        ),
    ],
    ids=["one rank", "vllm", "sglang with data-parallel attention"],
)
def test_several_ranks_each_get_a_series(proc, page, series):
    with serving_app(PlainTextResponse(page.replace("; ", "\n"))) as url:
        proc.rules = [EngineRule(port=8000, metrics_url=url)]
        proc.add_vllm(100)
        endpoint = EngineEndpoint(proc.find_engines()[0], proc.procfs)
        endpoint.read(1000)

        readings = endpoint.read(1000)

    assert [(reading.id, reading.labels.get("rank"), reading.values) for reading in readings] == series


def test_a_histogram_of_each_requests_mean_is_not_taken_for_gaps():
    pages = [format_histogram("trtllm_time_per_output_token_seconds", count, count) for count in (1, 2)]

    assert convert_pages(*pages)[1] == {}


@pytest.mark.parametrize(
    "page",
    [
        'vllm:request_success_total{{finished_reason="stop"}} {n};'
        ' vllm:request_success_total{{finished_reason="length"}} {n}0',
        "sglang:num_requests_total {n}{n}",
        "trtllm_request_success_total {n}{n}",
    ],
)
def test_finished_requests_are_added_up_over_reasons(page):
    assert convert_pages(page.format(n=2), page.format(n=4))[1]["requests_finished_per_second"] == 11


def test_real_scrapes_agree_with_what_the_client_saw():
    scrapes = convert_real_scrapes()
    gaps_seconds = []
    for request in json_lines(find_outside_data("vllm-cpu/client.jsonl.gz")):
        for choice in (0, 1):
            times = [time for time, index, tokens in request["chunks"] if index == choice and tokens]
            gaps_seconds += [later - earlier for earlier, later in pairwise(times)]

    def integrate(rate):
        return sum(
            metrics[rate] * (time - previous_time)
            for (previous_time, _), (time, metrics) in pairwise(scrapes)
        )

    assert integrate("requests_finished_per_second") == pytest.approx(487)  # The capture has so many spans.
    assert integrate("token_gaps_per_second") == pytest.approx(len(gaps_seconds), rel=0.01)
    assert integrate("requests_decoding") == pytest.approx(sum(gaps_seconds), rel=0.01)


def test_a_counter_reset_is_unknown_for_one_reading():
    pages = [f"vllm:generation_tokens_total {count}" for count in (100, 120, 4, 24)]

    assert [metrics.get("output_tokens_per_second") for metrics in convert_pages(*pages)] == [
        None,
        10,
        None,
        10,
    ]


def test_hits_counted_before_their_prompt_are_carried_over():
    pages = [
        f"vllm:prompt_tokens_total {prompt}; vllm:prefix_cache_hits_total {hits}"
        for prompt, hits in ((0, 0), (0, 80), (100, 80))
    ]

    assert [metrics["prefill_tokens_per_second"] for metrics in convert_pages(*pages)[1:]] == [0, 10]


def test_real_scrapes_give_the_captures_engine_samples():
    metrics_by_time_ms = {round(time * 1000): metrics for time, metrics in convert_real_scrapes()}
    sample_batch = json_lines(CAPTURE_SAMPLES)[20]
    recorded = next(series for series in sample_batch["series"] if series["scope"] == "engine")

    for name, recorded_values in recorded["values"].items():
        values = [metrics_by_time_ms[time_ms][name] for time_ms in recorded["time_unix_ms"]]
        assert values == pytest.approx(recorded_values, abs=1e-3)


@pytest.mark.parametrize(
    ("listener", "expected_text"),
    [
        ({"address": "0.0.0.0"}, "http://127.0.0.1:8001/metrics"),
        ({"address": "0.0.0.0", "pod_ip": "192.0.2.7"}, "http://192.0.2.7:8001/metrics"),
        ({"address": "127.0.0.1", "pod_ip": "192.0.2.7"}, "only inside its container"),
        ({"address": "0.0.0.0", "owned": False}, "not listening on port 8001"),
        ({"address": "0.0.0.0", "state": "01"}, "not listening on port 8001"),
    ],
)
def test_only_a_port_that_the_engine_listens_on_is_chosen(proc, listener, expected_text):
    proc.add_vllm(100, flags=["--port", "8001"])
    proc.add_socket(100, port=8001, **listener)

    try:
        # Nothing is contacted.
        url_or_error = EngineEndpoint(proc.find_engines()[0], proc.procfs)._find_url()
    except ScrapeError as error:
        url_or_error = str(error)
    assert expected_text in url_or_error


@pytest.mark.parametrize(
    ("page", "status", "reason"),
    [("", 404, "HTTP 404; drop --disable-log-stats"), ("up 1", 200, "none of the series")],
)
def test_an_endpoint_without_metrics_gives_a_reason_and_no_reading(proc, page, status, reason):
    with serving_app(PlainTextResponse(page, status)) as url:
        proc.rules = [EngineRule(port=8000, metrics_url=url)]
        proc.add_vllm(100)
        endpoint = EngineEndpoint(proc.find_engines()[0], proc.procfs)

        assert endpoint.read(1000) == []
    assert reason in endpoint.problems["engine state"]


def test_a_default_port_on_the_host_is_not_taken_on_trust(proc):
    proc.add_vllm(100)
    proc.add_socket(100, "0.0.0.0", 8000)
    (proc.root / "100/fd/3").unlink()  # The open files of another user's process are hidden.

    with pytest.raises(ScrapeError, match="set metrics_url"):
        EngineEndpoint(proc.find_engines()[0], proc.procfs)._find_url()


def test_a_pod_with_two_addresses_is_reached_at_the_address_next_to_its_gateway(proc):
    proc.add_vllm(100)
    proc.add_socket(100, "0.0.0.0", 8000, pod_ip="198.51.100.5")
    proc.write(
        "100/net/fib_trie", "".join(f"|-- {ip}\n /32 host LOCAL\n" for ip in ("192.0.2.7", "198.51.100.5"))
    )
    proc.write("100/net/route", "Iface Destination Gateway\neth0 00000000 016433C6\n")

    assert (
        EngineEndpoint(proc.find_engines()[0], proc.procfs)._find_url() == "http://198.51.100.5:8000/metrics"
    )


def test_a_password_in_the_url_is_sent_and_never_shown():
    authorizations = []

    async def reject(scope, receive, send):
        authorizations.append(dict(scope["headers"])[b"authorization"])
        await PlainTextResponse("", 401)(scope, receive, send)

    with serving_app(reject) as url, pytest.raises(ScrapeError, match=f"^{url}/größe answers HTTP 401$"):
        PrometheusScraper(url.replace("://", "://me:hunter2@") + "/größe", ENGINE_SERIES_NAMES).scrape()

    assert authorizations == [b"Basic bWU6aHVudGVyMg=="]
