"""The GPU page: every node as a map, or one with its processes."""

from tailgauge.charts.colours import CAUSE_COLOURS
from tailgauge.charts.time_axis import TimeAxis
from tailgauge.model.causes import Cause
from tailgauge.model.gpu_flags import Extent, Flag
from tailgauge.model.pages.gpus import READINGS, GpusPage, GpuState, NodeState, Process
from tailgauge.model.times import rfc3339
from tailgauge.model.units import UNKNOWN, Unit, counted, format_amount, format_duration
from tailgauge_agent.errors import BadPayloadError
from tailgauge_dashboard.parts import cards
from tailgauge_dashboard.parts.figures import draw_timeline, track_figures
from tailgauge_dashboard.parts.frame import Frame, heading, sentence
from tailgauge_dashboard.parts.markup import (
    Html,
    badge,
    lead,
    link,
    listing,
    muted,
    notice,
    section,
    show,
    tag,
    with_code,
)
from tailgauge_dashboard.parts.tables import Column, download, table
from tailgauge_dashboard.parts.view import View, moment_in

_MOST_NODES = 60
_MAX_INCIDENTS_SHOWN = 3


def page() -> None:
    frame = Frame("gpus")
    frame.part(_draw, refresh=not (frame.address.get("to") or frame.address.get("at")))


def _draw(view: View) -> None:
    address, problem = view.address, ""
    wanted = {"at": rfc3339(moment_in(address, "at", view.zone)) if address.get("at") else None}
    try:
        if address.get("node"):
            _draw_node(view.ask(GpusPage, "gpus", wanted | {"node": address.get("node")}), view)
            return
    except BadPayloadError as error:
        problem = notice(sentence(error))
    found = view.ask(GpusPage, "gpus", wanted)
    shown = found.nodes if address.get("all") else found.nodes[:_MOST_NODES]
    records = [_record(node, gpu) for node in found.nodes for group in node.switches for gpu in group]
    more = (
        link(f"Show all {len(found.nodes):,} nodes", address.here({"all": "nodes"}), data_stay="")
        if shown != found.nodes
        else ""
    )
    show(
        heading(view, "GPUs"),
        problem,
        lead(found.headline),
        muted(_scope(found, view)),
        tag("div", *(_node(one, view) for one in shown), class_="nodes"),
        tag("div", muted(more, download("gpus", records) if records else ""), class_="table"),
    )


def _draw_node(found: GpusPage, view: View) -> None:
    [node] = found.nodes
    incident = node.culprit_incident
    told = (
        f"At {view.time(found.moment)}: {incident.culprit.label} is slowing {incident.place}."
        if incident and incident.culprit
        else found.headline
    )
    gpus = [gpu for group in node.switches for gpu in group]
    flags = [f"{gpu.title}: {one.label}, {_flag_times(one, view)}" for gpu in gpus for one in gpu.flags]
    show(
        heading(view, node.name, " ", cards.simulated_badge(node.simulated)),
        lead(told),
        muted(_scope(found, view)),
        *(cards.incident_card(one, view) for one in node.incidents[:_MAX_INCIDENTS_SHOWN]),
        _more_incidents(node, view),
        _pauses(node, view),
        _map(node, view, detailed=True),
        *([section("Processes"), _processes(node)] if node.processes else []),
        *([section("Throttling and faults", muted("in the whole range")), listing(flags)] if flags else []),
        section("What the agent cannot see here"),
        listing(
            [
                tag("span", f"{one.what[:1].upper()}{one.what[1:]}. ", with_code(one.mend))
                for one in node.unseen
            ]
        )
        if node.unseen
        else tag("p", "Only other virtual machines on the same host, which no agent can see."),
    )
    if found.tracks:
        axis = TimeAxis(found.start, min(found.end, view.end), node.incidents, view.zone)
        show(section("Over time", muted("an hour at most")))
        draw_timeline(track_figures(found.tracks, axis), axis)


def _scope(found: GpusPage, view: View) -> str:
    return (
        "Incidents, faults and throttling are of the whole range."
        f" Users and readings are as of {view.time(found.moment)}."
    )


def _more_incidents(node: NodeState, view: View) -> str:
    if (more := node.incident_count - _MAX_INCIDENTS_SHOWN) <= 0:
        return ""
    return muted(link(f"{counted(more, 'more incident')} in this range", view.address.to("incident")))


def _pauses(node: NodeState, view: View) -> str:
    if not node.pauses:
        return ""
    total = format_duration(sum((end - start).total_seconds() for start, end in node.pauses))
    start, end = max(node.pauses, key=lambda pause: pause[1] - pause[0])
    which = f"in {len(node.pauses):,} periods, the longest " if len(node.pauses) > 1 else ""
    return notice(
        f"Samples are missing for {total}, {which}from {view.time(start)} to {view.time(end)}."
        " A fault or throttling in that time may be missing too."
    )


def _node(node: NodeState, view: View) -> Html:
    state = (
        ""
        if node.reporting
        else badge(
            f"? no samples; last heard {view.ago(node.last_sample)}" if node.last_sample else "? no agent"
        )
    )
    incidents = [
        cards.incident_link(cards.cause_badge(one.cause), one, view)
        for one in node.incidents[:_MAX_INCIDENTS_SHOWN]
    ]
    models = dict.fromkeys(gpu.model for group in node.switches for gpu in group if gpu.model)
    about = muted("; ".join(filter(None, [", ".join(models), ", ".join(node.deployments)])))
    title = link(node.name, view.address.here({"node": node.name, "all": None}))
    head = tag(
        "div",
        title,
        " ",
        cards.simulated_badge(node.simulated),
        state,
        *incidents,
        _more_incidents(node, view),
        about,
    )
    unseen = (
        muted(f"Cannot see {'; '.join(one.what for one in node.unseen)}.")
        if node.unseen and node.reporting
        else ""
    )
    return tag("div", head, _pauses(node, view), _map(node, view, detailed=False), unseen, class_="node")


def _map(node: NodeState, view: View, detailed: bool) -> Html:
    groups = (
        tag(
            "fieldset",
            tag("legend", f"PCIe switch {switch}" if switch else "no switch known"),
            *(_tile(gpu, view, detailed) for gpu in group),
            class_="switch" if switch else "switch unknown",
        )
        for group in node.switches
        for switch in [group[0].pcie_switch]
    )
    return tag("div", *groups, class_="switches")


def _tile(gpu: GpuState, view: View, detailed: bool) -> Html:
    readings = gpu.readings
    shares = (
        {"SM": "sm_active_ratio", "HBM": "hbm_bandwidth_ratio"}
        if "sm_active_ratio" in readings
        else {"busy": "gpu_busy_time_ratio"}
    )
    known = {title: readings[key] for title, key in shares.items() if key in readings}
    units: dict[str, Unit] = {"sm_clock_mhz": "mhz", "temperature_celsius": "celsius", "power_watts": "watts"}
    health = ", ".join(
        format_amount(round(readings[key]), unit) for key, unit in units.items() if key in readings
    )
    users = ", ".join(gpu.users) or ("free" if gpu.users_known else "users unknown")
    kinds = {flag.label: flag.kind for flag in gpu.flags}
    grave = [label for label, kind in kinds.items() if not kind.is_routine]
    colour = (
        CAUSE_COLOURS[Cause.GPU_NEIGHBOR]
        if gpu.has_culprit
        else CAUSE_COLOURS[Cause.GPU_FAULT]
        if grave
        else None
    )
    return tag(
        "div",
        tag("strong", gpu.title),
        tag("div", users, class_=None if detailed else "users"),
        tag("div", tag("span", style=f"width: {next(iter(known.values())):.0%}"), class_="meter")
        if known
        else "",
        muted(", ".join(f"{title} {share:.0%}" for title, share in known.items()) or "no readings"),
        muted(health) if detailed else "",
        badge("◆ culprit here", CAUSE_COLOURS[Cause.GPU_NEIGHBOR]) if gpu.has_culprit else "",
        *(badge(f"■ {label}", CAUSE_COLOURS[Cause.GPU_FAULT]) for label in grave),
        *(muted(label) for label, kind in kinds.items() if kind.is_routine),
        class_="gpu marked" if colour else "gpu",
        style=f"--marked: {colour}" if colour else None,
        title="\n".join(
            [gpu.uuid, users, health, *(f"{one.label}, {_flag_times(one, view)}" for one in gpu.flags)]
        ),
    )


def _flag_times(flag: Flag, view: View) -> str:
    first, last = view.time(flag.first), view.time(flag.last)
    if flag.first == flag.last:
        return first
    if flag.extent is Extent.POSSIBLY:
        return f"as it was at {first} and at {last}, with no record of the time between"
    if flag.extent is Extent.AT_TIMES:
        return f"at times between {first} and {last}"
    return f"{first} to {last}"


def _processes(node: NodeState) -> Html:
    def name(one: Process) -> Html:
        role = badge("◆ culprit", CAUSE_COLOURS[Cause.GPU_NEIGHBOR]) if one.is_culprit else ""
        return tag(
            "div", tag("strong", one.name or "unnamed"), " ", role, muted(f"pid {one.pid or 'unknown'}")
        )

    columns: list[Column[Process]] = [
        Column("Process", name),
        Column("Deployment", lambda one: one.deployment or "not a watched engine"),
        *[Column[Process]("Pod", lambda one: one.pod or "")] * any(one.pod for one in node.processes),
        Column("On", lambda one: ", ".join(one.gpus) or "CPU only"),
        Column(
            "SM active",
            lambda one: UNKNOWN if one.sm_active_ratio is None else f"{one.sm_active_ratio:.0%}",
            True,
        ),
        Column(
            "GPU memory",
            lambda one: UNKNOWN if one.gpu_memory_bytes is None else f"{one.gpu_memory_bytes / 1e9:.1f} GB",
            True,
        ),
        Column("CPU cores", lambda one: UNKNOWN if one.cpu_cores is None else f"{one.cpu_cores:.2f}", True),
    ]
    return table(
        "processes",
        node.processes,
        columns,
        lambda one: {"node": node.name, **one.model_dump(), "simulated": node.simulated},
    )


def _record(node: NodeState, gpu: GpuState) -> dict[str, object]:
    return {
        "node": node.name,
        **gpu.model_dump(exclude={"readings", "flags"}),
        **{key: gpu.readings.get(key) for key in READINGS},
        "flags": list(dict.fromkeys(flag.label for flag in gpu.flags)),
        "simulated": node.simulated,
    }
