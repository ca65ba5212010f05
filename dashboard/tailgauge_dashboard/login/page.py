"""The pages for signing in and after signing out. They have no script, and load nothing."""

from urllib.parse import urlencode

from starlette.responses import HTMLResponse

from tailgauge_dashboard.parts.markup import Html, link, muted, tag, with_code

_STYLES = Html("""
:root { color-scheme: light dark; font: 1rem/1.5 system-ui, sans-serif; }
body { margin: 0; background: light-dark(#fff, #0e1117); }
main { max-width: 22rem; margin: 14vh auto 0; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; margin: 0 0 1rem; }
input, button, a { display: block; box-sizing: border-box; width: 100%; margin: 0.3rem 0 0.8rem;
  padding: 0.55rem 0.8rem; border: 1px solid #8888; border-radius: 6px; font: inherit; }
button, a { background: #0072b2; border-color: #0072b2; color: #fff; font-weight: 600; text-align: center;
  text-decoration: none; cursor: pointer; }
a ~ form { margin-top: 1.6rem; }
a ~ form button { background: none; color: inherit; border-color: #8888; }
.notice { padding: 0.5rem 0.9rem; border-radius: 6px; background: #e69f0026; }
.muted { font-size: 0.85rem; opacity: 0.75; }
""")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
}


def login_page(wanted: str, has_oidc: bool, problem: str = "", status: int = 401) -> HTMLResponse:
    """`wanted` is where they were going, below the dashboard's root."""
    query = urlencode({"next": wanted})
    field = tag(
        "input",
        type="password",
        name="token",
        required="",
        autocomplete="current-password",
        autofocus=None if has_oidc else "",
    )
    form = tag(
        "form",
        tag("label", "Or with a token" if has_oidc else "Token", field),
        tag("button", "Sign in with the token" if has_oidc else "Sign in"),
        method="post",
        action=f"./login?{query}",
    )
    main = tag(
        "main",
        tag("h1", "Sign in to tailgauge"),
        tag("p", problem, class_="notice", role="alert") if problem else "",
        link("Sign in with single sign-on", f"./login-oidc?{query}") if has_oidc else "",
        form,
        muted(with_code("Whoever runs tailgauge can make you one with `tailgauge token create`.")),
    )
    return _page("Sign in to tailgauge", main, status)


def signed_out_page(wanted: str, reason: str) -> HTMLResponse:
    again = link("Sign in again", f"./login?{urlencode({'next': wanted})}")
    return _page(
        "Signed out of tailgauge", tag("main", tag("h1", "Signed out"), tag("p", reason), again), 401
    )


def _page(title: str, main: Html, status: int) -> HTMLResponse:
    viewport = '<meta name="viewport" content="width=device-width, initial-scale=1">'
    head = f"{viewport}{tag('title', title)}{tag('style', _STYLES)}"
    return HTMLResponse(f'<!doctype html><html lang="en">{head}{main}</html>', status, _HEADERS)
