import html

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailgauge.destinations.text import fit, safe_link


@given(st.text("&<>a;推🔥", max_size=30), st.integers(3, 60))
def test_fitted_text_is_within_the_limit_and_a_start_of_the_original(text, limit):
    fitted = fit(text, limit, escape=html.escape)

    assert len(fitted.encode()) <= limit
    if len(html.escape(text).encode()) <= limit:
        assert fitted == html.escape(text)
    else:
        assert fitted in {html.escape(text[:end]) + "…" for end in range(len(text))}


@pytest.mark.parametrize(
    ("link", "expected"),
    [
        ("http://a/?n=<b|c> 9%&m=%20", "http://a/?n=%3Cb%7Cc%3E%209%25&m=%20"),
        ("http://a/page?n=" + "🔥" * 256, "http://a/page"),
        ("javascript:alert(1)", None),
        ("/page", None),
    ],
    ids=["markup", "overlong", "script", "relative"],
)
def test_links_are_made_safe_or_left_out(link, expected):
    assert safe_link(link) == expected
