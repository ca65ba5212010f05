"""Forms that change something, and what became of them."""

from collections.abc import Callable, Mapping
from datetime import timedelta

import streamlit as st

from tailgauge.model.alerts import NewSilence, Silence
from tailgauge.model.names import MAX_NAME_CHARACTERS
from tailgauge_agent.errors import TailgaugeError
from tailgauge_dashboard.parts.frame import sentence
from tailgauge_dashboard.parts.markup import notice, show, tag
from tailgauge_dashboard.parts.view import View

_LENGTHS = {"1 hour": 1, "4 hours": 4, "1 day": 24, "1 week": 168}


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


def silence_fields(view: View, match: Callable[[], dict[str, str]]) -> None:
    """The rest of a form that makes a silence."""

    def silence() -> str:
        if not (labels := match()):
            raise TailgaugeError("choose an alert, a deployment or a node")
        end = view.client.catalog().now + timedelta(hours=_LENGTHS[st.session_state["silence-length"]])
        made = view.client.silence(
            NewSilence(match=labels, end=end, comment=st.session_state["silence-comment"])
        )
        return f"Silenced until {view.time(made.end)}."

    st.radio("For", list(_LENGTHS), key="silence-length", horizontal=True)
    st.text_input("Why", key="silence-comment", max_chars=MAX_NAME_CHARACTERS)
    st.form_submit_button("Add the silence", on_click=attempt("silence", silence))


def draw_silence(silence: Silence, view: View) -> None:
    def end() -> str:
        return f"Silence {view.client.unsilence(silence.id).id} has ended."

    with st.container(horizontal=True, vertical_alignment="center"):
        until = f"Silence {silence.id}: {matching(silence.match)}, until {view.time(silence.end)}. "
        show(tag("p", until, tag("em", silence.comment)))
        st.button("End it", key=f"end-silence-{silence.id}", on_click=attempt("silence", end))
