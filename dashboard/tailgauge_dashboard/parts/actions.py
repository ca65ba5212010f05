"""Forms that change something, and what became of them."""

from collections.abc import Callable, Mapping
from datetime import timedelta

import streamlit as st

from tailgauge.model.alerts import AlertName, Silence, SilenceRequest
from tailgauge.model.names import MAX_NAME_CHARACTERS
from tailgauge.model.silence_captions import describe_coverage, list_coverage
from tailgauge_agent.errors import BadPayloadError, TailgaugeError
from tailgauge_dashboard.parts.frame import sentence
from tailgauge_dashboard.parts.markup import listing, muted, notice, show, tag
from tailgauge_dashboard.parts.view import View

_LENGTHS = {"1 hour": 1, "4 hours": 4, "1 day": 24, "1 week": 168}
_ANY = "Any"
_ALLOW_UNKNOWN = "silence-allow-unknown"


def attempt(name: str, action: Callable[[], str]) -> Callable[[], None]:
    """A button's callback. It runs before the page is drawn, so the page shows its effect."""

    def run() -> None:
        try:
            st.session_state[f"{name}-outcome"] = tag("p", action(), role="status", class_="done")
        except TailgaugeError as error:
            st.session_state[f"{name}-outcome"] = notice(f"That did not work. {sentence(error)}")

    return run


def show_outcome(name: str) -> None:
    show(st.session_state.pop(f"{name}-outcome", ""))


def matching(match: Mapping[str, str]) -> str:
    return ", ".join(f"{label} = {value}" for label, value in match.items())


def draw_silence_picker(view: View) -> None:
    """Draws the fields that choose a silence's labels. They are in no form, so the preview follows them."""
    names = [name.value for name in AlertName if name not in (AlertName.TRIAL, AlertName.WEEKLY_REPORT)]
    deployments = [deployment.name for deployment in view.catalog.deployments]
    with st.container(horizontal=True):
        st.selectbox("Alert", names, None, key="silence-alertname", placeholder=_ANY)
        st.selectbox(
            "Deployment",
            deployments,
            None,
            key="silence-deployment",
            placeholder=_ANY,
            accept_new_options=True,
        )
        st.text_input("Node", key="silence-node", placeholder=_ANY)
    st.checkbox("Allow a name that is yet to be seen, ahead of planned work", key=_ALLOW_UNKNOWN)

    def match() -> dict[str, str]:
        chosen = {
            label: st.session_state[f"silence-{label}"] for label in ("alertname", "deployment", "node")
        }
        return {label: value.strip() for label, value in chosen.items() if value and value.strip()}

    draw_silence_form(view, match)


def draw_silence_form(view: View, match: Callable[[], dict[str, str]]) -> None:
    """Draws what a silence with these labels would cover, and the form that saves it."""
    show(*_preview(view, match()))
    with st.form("silence", border=False):
        st.radio("For", list(_LENGTHS), key="silence-length", horizontal=True)
        st.text_input("Why", key="silence-comment", max_chars=MAX_NAME_CHARACTERS)
        st.form_submit_button(
            "Add the silence", on_click=attempt("silence", lambda: _save_silence(view, match()))
        )


def _save_silence(view: View, match: dict[str, str]) -> str:
    if not match:
        raise TailgaugeError("choose an alert, a deployment or a node")
    request = SilenceRequest(
        match=match,
        end=view.client.catalog().now + timedelta(hours=_LENGTHS[st.session_state["silence-length"]]),
        comment=st.session_state["silence-comment"],
        allow_unknown=st.session_state.get(_ALLOW_UNKNOWN, False),
    )
    return f"Silenced until {view.time(view.client.silence(request).end)}."


def _preview(view: View, match: dict[str, str]) -> list[str]:
    if not match:
        return [muted("Choose an alert, a deployment or a node to see what the silence would cover.")]
    try:
        preview = view.client.preview_silence(match, st.session_state.get(_ALLOW_UNKNOWN, False))
    except BadPayloadError as error:
        return [notice(sentence(error))]
    lists = (
        tag("div", tag("strong", heading), listing(lines))
        for heading, lines in list_coverage(preview).items()
    )
    return [tag("p", describe_coverage(preview)), *lists]


def draw_silence(silence: Silence, view: View) -> None:
    def end() -> str:
        return f"Silence {view.client.unsilence(silence.id).id} has ended."

    with st.container(horizontal=True, vertical_alignment="center"):
        until = f"Silence {silence.id}: {matching(silence.match)}, until {view.time(silence.end)}. "
        show(tag("p", until, tag("em", silence.comment)))
        st.button("End it", key=f"end-silence-{silence.id}", on_click=attempt("silence", end))
