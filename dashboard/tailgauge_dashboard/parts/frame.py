"""What every page does: reach the collector, draw the bar, refresh, and fail in words."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from urllib.parse import urlencode

import streamlit as st

from tailgauge.client import Client
from tailgauge_agent.credentials import Credentials, NoTokenError
from tailgauge_agent.errors import TailgaugeError, UnavailableError
from tailgauge_dashboard.login.visitors import Visitor, own_client, settings, visitor_with
from tailgauge_dashboard.parts.controls import bar
from tailgauge_dashboard.parts.markup import Html, lead, link, muted, notice, show, tag
from tailgauge_dashboard.parts.view import NO_RANGE, Address, View, address_of, between, view_of

log = logging.getLogger(__name__)

Draw = Callable[[View], None]

REFRESH_SECONDS = 10


def collector() -> Client:
    """As the visitor. A page that stays open must not outlast its session."""
    if not settings().login:
        return own_client()
    if not (visitor := _visitor()):
        raise NoTokenError("the session has ended")
    return visitor.client


def only_tenant() -> str | None:
    if visitor := _visitor():
        return visitor.grant.tenant
    if not settings().login and Credentials.given().current_token():
        with suppress(TailgaugeError):
            return own_client().whoami().tenant
    return None


class Frame:
    def __init__(
        self, page: str, ranged: bool = True, of_deployment: bool = False, tenant: str | None = None
    ) -> None:
        self.address = address_of(page, st.query_params.to_dict() | ({"tenant": tenant} if tenant else {}))
        self._deployment = self.address.get("name") if of_deployment else None
        try:
            self._first: View | None = self._view()
        except TailgaugeError:
            self._first = None  # Each part tries again, and says why.
        st.html(_assets(), unsafe_allow_javascript=True)
        plain = tag("header", tag("nav", tag("strong", "tailgauge")), class_="bar")
        show(plain if tenant else bar(self.address, self._first, ranged), _signed_in())

    def part(self, draw: Draw, refresh: bool = True, first: bool = True) -> None:
        """A part that is not the `first` leaves it to that one to tell of trouble with the collector."""
        at_hand = iter([self._first])

        # One that could not be drawn is tried again until it can.
        @st.fragment(run_every=REFRESH_SECONDS if refresh or not self._first else None)
        def drawn() -> None:
            with _in_words(self.address, first):
                view = next(at_hand, None) or self._view()
                if first:
                    show(*map(notice, view.notices))
                    if refresh:
                        st.html(tag("div", class_="tg-assets", data_refreshed=view.time(view.catalog.now)))
                draw(view)

        with st.container():
            drawn()

    def _view(self) -> View:
        return view_of(collector(), self.address, self._deployment)


def heading(view: View, *title: str) -> Html:
    """With the range, and a way from it to the present or back."""
    shown = f"{view.time(view.start)} to {'now' if view.live else view.time(view.end)}. "
    if view.live:
        state = [
            f"Refreshed every {REFRESH_SECONDS} s. ",
            link("Pause", view.address.here(between(view.start, view.end))),
        ]
    else:
        state = [link("Go to now", view.address.here(NO_RANGE | {"last": "1h", "at": None}))]
    old = f"No request has ended in the last hour. These are the latest on record, {view.ago(view.end)}."
    return tag("div", tag("h1", *title), muted(shown, *state), notice(old) if view.is_old else "")


def sentence(error: Exception) -> str:
    text = str(error)
    return text[:1].upper() + text[1:] + "." * (not text.endswith((".", "?")))


def _visitor() -> Visitor | None:
    return visitor_with(st.context.cookies) if settings().login else None


def _signed_in() -> str:
    if not (visitor := _visitor()):
        return ""
    # These links lack "./", so the browser follows them instead of our script.
    who = muted(f"Signed in as {visitor.name} ({visitor.grant.label}). ", link("Sign out", "logout"))
    return tag("div", who, style="text-align: right")


@contextmanager
def _in_words(address: Address, first: bool) -> Iterator[None]:
    back = tag("p", link("Go to the fleet", address.to("", NO_RANGE)))
    try:
        yield
    except NoTokenError as error:
        if first and settings().login:
            again = link("Sign in again", f"login?{urlencode({'next': address.here({}).removeprefix('./')})}")
            show(tag("h1", "Signed out"), lead("Your session has ended, or your token was revoked. ", again))
        elif first:
            show(tag("h1", "The dashboard has no access"), notice(sentence(error)))
    except UnavailableError as error:
        if first:
            show(
                tag("h1", "No data to show"),
                lead("Nothing can be judged right now."),
                notice(sentence(error)),
            )
    except TailgaugeError as error:
        show(tag("h1", "Nothing to show") if first else "", notice(sentence(error)), back)
    except Exception:
        log.exception("a page could not be drawn")
        show(notice("This page could not be drawn. The cause is in the dashboard's log."), back)


@cache
def _assets() -> str:
    styles, script = (Path(__file__).with_name(name).read_text("utf-8") for name in ("styles.css", "page.js"))
    if settings().login:
        script += Path(__file__).with_name("session.js").read_text("utf-8")
    return f'<div class="tg-assets"><style>{styles}</style><script>{script}</script></div>'
