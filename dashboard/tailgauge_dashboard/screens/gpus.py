"""The GPU page: a map of every node's GPUs, or one node with its processes and charts."""

from tailgauge.charts.colors import CAUSE_COLORS
from tailgauge.charts.time_axis import TimeAxis
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.pages.gpus import TILE_METRICS, GpusPage, GpuTile, NodeOverview, ProcessRow
from tailgauge.model.telemetry.gpu_flags import GpuFlag, GpuFlagExtent, GpuFlagKind
from tailgauge.model.times import format_rfc3339
from tailgauge.model.units import UNKNOWN, Unit, format_amount, format_count, format_duration
from tailgauge_agent.shared.errors import BadPayloadError
from tailgauge_dashboard.components import cards
from tailgauge_dashboard.components.context import PageContext, parse_moment
from tailgauge_dashboard.components.figures import build_track_figures, draw_timeline
from tailgauge_dashboard.components.layout import PageLayout, render_heading
from tailgauge_dashboard.components.markup import (
    Html,
    badge,
    bullet_list,
    capitalize,
    draw,
    format_error,
    lead,
    link,
    muted,
    notice,
    section,
    tag,
    text_with_code,
)
from tailgauge_dashboard.components.tables import (
    CsvRecord,
    HtmlColumn,
    format_optional,
    render_csv_button,
    render_table,
)

_MAX_NODES_SHOWN = 60
_MAX_INCIDENTS_SHOWN = 3  # For one node.
_CULPRIT_COLOR = CAUSE_COLORS[Cause.GPU_NEIGHBOR]
_FAULT_COLOR = CAUSE_COLORS[Cause.GPU_FAULT]
_HEALTH_UNITS: dict[str, Unit] = {
    "sm_clock_mhz": "mhz",
    "temperature_celsius": "celsius",
    "power_watts": "watts",
}


def draw_page() -> None:
    layout = PageLayout("gpus")
    layout.draw_part(_draw_node_or_fleet, refresh=not (layout.url.get("to") or layout.url.get("at")))


def _draw_node_or_fleet(context: PageContext) -> None:
    url = context.url
    moment = format_rfc3339(parse_moment(url, "at", context.zone)) if url.get("at") else None
    problem = ""
    if node := url.get("node"):
        try:
            page = context.fetch_for_range(GpusPage, "gpus", {"at": moment, "node": node})
        except BadPayloadError as error:  # An unknown node gets a notice above the map of all nodes.
            problem = notice(format_error(error))
        else:
            _draw_node(page, context)
            return
    _draw_all_nodes(context.fetch_for_range(GpusPage, "gpus", {"at": moment}), problem, context)


def _draw_all_nodes(page: GpusPage, problem: str, context: PageContext) -> None:
    nodes = page.nodes
    show_all_link = ""
    if len(nodes) > _MAX_NODES_SHOWN and not context.url.get("all"):
        all_nodes_url = context.url.link_here({"all": "nodes"})
        show_all_link = link(f"Show all {len(nodes):,} nodes", all_nodes_url, data_stay="")
        nodes = nodes[:_MAX_NODES_SHOWN]
    records = [_to_csv_record(node, gpu) for node in page.nodes for gpu in node.gpus]
    draw(
        render_heading(context, "GPUs"),
        problem,
        lead(page.headline),
        _render_scope_note(page, context),
        tag("div", *(_render_node_box(node, context) for node in nodes), class_="nodes"),
        tag(
            "div", muted(show_all_link, render_csv_button("gpus", records) if records else ""), class_="table"
        ),
    )


def _draw_node(page: GpusPage, context: PageContext) -> None:
    """Draws one node's incidents, GPUs, processes, faults and blind spots, and then its charts."""
    [node] = page.nodes
    headline = page.headline
    incident = node.culprit_incident
    if incident:
        culprits = " and ".join(culprit.label for culprit in incident.culprits)
        verb = "is" if len(incident.culprits) == 1 else "are"
        harm = "causing jitter in" if incident.stalls else "slowing"
        headline = f"At {context.format_time(page.moment)}: {culprits} {verb} {harm} {incident.place}."
    parts = [
        render_heading(context, node.name, " ", cards.render_simulated_badge(node.simulated)),
        lead(headline),
        _render_scope_note(page, context),
        *(
            cards.render_incident_card(incident, context)
            for incident in node.incidents[:_MAX_INCIDENTS_SHOWN]
        ),
        _render_more_incidents_link(node, context),
        _render_pauses(node, context),
        _render_gpu_map(node, context, is_detailed=True),
    ]
    if node.processes:
        parts += [section("Processes"), _render_process_table(node)]
    flag_lines = [f"{gpu.title}: {_describe_flag(flag, context)}" for gpu in node.gpus for flag in gpu.flags]
    if flag_lines:
        parts += [section("Throttling and faults", muted("in the whole range")), bullet_list(flag_lines)]
    draw(*parts, section("What the agent cannot see here"), _render_blind_spots(node))
    if page.tracks:
        axis = TimeAxis(page.start, min(page.end, context.end), node.incidents, context.zone)
        draw(section("Over time", muted("an hour at most")))
        draw_timeline(build_track_figures(page.tracks, axis), axis)


def _render_scope_note(page: GpusPage, context: PageContext) -> Html:
    return muted(
        "Incidents, faults and throttling are of the whole range."
        f" Users and readings are as of {context.format_time(page.moment)}."
    )


def _render_blind_spots(node: NodeOverview) -> Html:
    if not node.blind_spots:
        return tag("p", "Only other virtual machines on the same host, which no agent can see.")
    return bullet_list(
        [tag("span", f"{capitalize(spot.subject)}. ", text_with_code(spot.fix)) for spot in node.blind_spots]
    )


def _render_more_incidents_link(node: NodeOverview, context: PageContext) -> str:
    hidden_count = node.incident_count - _MAX_INCIDENTS_SHOWN
    if hidden_count <= 0:
        return ""
    text = f"{format_count(hidden_count, 'more incident')} in this range"
    return muted(link(text, context.url.link_to("incident")))


def _render_pauses(node: NodeOverview, context: PageContext) -> str:
    """Warns if the node sent no samples for part of the range."""
    if not node.pauses:
        return ""
    total = format_duration(sum((end - start).total_seconds() for start, end in node.pauses))
    longest_start, longest_end = max(node.pauses, key=lambda pause: pause[1] - pause[0])
    period = f"from {context.format_time(longest_start)} to {context.format_time(longest_end)}"
    if len(node.pauses) > 1:
        period = f"in {len(node.pauses):,} periods, the longest {period}"
    return notice(
        f"Samples are missing for {total}, {period}. A fault or throttling in that time may be missing too."
    )


def _render_node_box(node: NodeOverview, context: PageContext) -> Html:
    """Returns one node's box on the map of all nodes."""
    incident_badges = [
        cards.render_incident_link(cards.render_cause_badges(incident), incident, context)
        for incident in node.incidents[:_MAX_INCIDENTS_SHOWN]
    ]
    gpu_models = ", ".join(dict.fromkeys(gpu.model for gpu in node.gpus if gpu.model))
    deployments = ", ".join(node.deployments)
    head = tag(
        "div",
        link(node.name, context.url.link_here({"node": node.name, "all": None})),
        " ",
        cards.render_simulated_badge(node.simulated),
        _render_no_samples_badge(node, context),
        *incident_badges,
        _render_more_incidents_link(node, context),
        muted("; ".join(filter(None, [gpu_models, deployments]))),
    )
    blind_spots = ""
    if node.blind_spots and node.is_reporting:
        blind_spots = muted(f"Cannot see {'; '.join(spot.subject for spot in node.blind_spots)}.")
    gpu_map = _render_gpu_map(node, context, is_detailed=False)
    return tag("div", head, _render_pauses(node, context), gpu_map, blind_spots, class_="node")


def _render_no_samples_badge(node: NodeOverview, context: PageContext) -> str:
    """Marks a node that sends no samples."""
    if node.is_reporting:
        return ""
    if node.last_sample:
        return badge(f"? no samples; last heard {context.format_age(node.last_sample)}")
    return badge("? no agent")


def _render_gpu_map(node: NodeOverview, context: PageContext, is_detailed: bool) -> Html:
    """Returns a node's GPUs as tiles, in a frame for each PCIe switch."""
    frames = []
    for gpus in node.gpus_by_switch:
        switch = gpus[0].pcie_switch
        legend = tag("legend", f"PCIe switch {switch}" if switch else "no switch known")
        tiles = [_render_tile(gpu, context, is_detailed) for gpu in gpus]
        frames.append(tag("fieldset", legend, *tiles, class_="switch" if switch else "switch unknown"))
    return tag("div", *frames, class_="switches")


def _render_tile(gpu: GpuTile, context: PageContext, is_detailed: bool) -> Html:
    """Returns one GPU's tile. Its tooltip always has the details that a small tile leaves out."""
    users = ", ".join(gpu.users) or ("free" if gpu.users_known else "users unknown")
    health = ", ".join(
        format_amount(round(gpu.readings[metric]), unit)
        for metric, unit in _HEALTH_UNITS.items()
        if metric in gpu.readings
    )
    serious_flags = dict.fromkeys(flag.label for flag in gpu.flags if not flag.kind.is_routine)
    routine_flags = dict.fromkeys(flag.label for flag in gpu.flags if flag.kind.is_routine)
    outline_color = None
    if gpu.has_culprit:
        outline_color = _CULPRIT_COLOR
    elif serious_flags:
        outline_color = _FAULT_COLOR
    return tag(
        "div",
        tag("strong", gpu.title),
        tag("div", users, class_=None if is_detailed else "users"),
        *_render_activity(gpu),
        muted(health) if is_detailed else "",
        badge("◆ culprit here", _CULPRIT_COLOR) if gpu.has_culprit else "",
        *(badge(f"■ {label}", _FAULT_COLOR) for label in serious_flags),
        *(muted(label) for label in routine_flags),
        class_="gpu marked" if outline_color else "gpu",
        style=f"--marked: {outline_color}" if outline_color else None,
        title="\n".join([gpu.uuid, users, health, *(_describe_flag(flag, context) for flag in gpu.flags)]),
    )


def _render_activity(gpu: GpuTile) -> list[Html]:
    """Returns a meter and a line for how busy a GPU is, from the best readings that it has."""
    if "sm_active_ratio" in gpu.readings:
        metrics_by_label = {"SM": "sm_active_ratio", "HBM": "hbm_bandwidth_ratio"}
    else:
        metrics_by_label = {"busy": "gpu_busy_time_ratio"}
    ratios = {
        label: gpu.readings[metric] for label, metric in metrics_by_label.items() if metric in gpu.readings
    }
    if not ratios:
        return [muted("no readings")]
    main_ratio = next(iter(ratios.values()))
    return [
        tag("div", tag("span", style=f"width: {main_ratio:.0%}"), class_="meter"),
        muted(", ".join(f"{label} {ratio:.0%}" for label, ratio in ratios.items())),
    ]


def _describe_flag(flag: GpuFlag, context: PageContext) -> str:
    """Names a fault or throttling, and says when it was, claiming no more than is known."""
    first = context.format_time(flag.first)
    last = context.format_time(flag.last)
    if flag.first == flag.last:
        period = first
    elif flag.extent is GpuFlagExtent.POSSIBLY:
        period = f"as it was at {first} and at {last}, with no record of the time between"
    elif flag.extent is GpuFlagExtent.AT_TIMES:
        period = f"at times between {first} and {last}"
    else:
        period = f"{first} to {last}"
    note = " (usual for a busy GPU, and no fault)" if flag.kind is GpuFlagKind.POWER_CAP else ""
    return f"{flag.label}, {period}{note}"


def _render_process_table(node: NodeOverview) -> Html:
    def to_csv_record(process: ProcessRow) -> CsvRecord:
        return {"node": node.name, **process.model_dump(), "simulated": node.simulated}

    columns: list[HtmlColumn[ProcessRow]] = [
        HtmlColumn("Process", _render_process_name),
        HtmlColumn("Deployment", lambda process: process.deployment or "not a watched engine"),
    ]
    if any(process.pod for process in node.processes):
        columns.append(HtmlColumn("Pod", lambda process: process.pod or ""))
    columns += [
        HtmlColumn("On", lambda process: ", ".join(process.gpus) or "CPU only"),
        HtmlColumn(
            "SM active", lambda process: format_optional(process.sm_active_ratio, "{:.0%}"), is_numeric=True
        ),
        HtmlColumn("GPU memory", _format_gpu_memory, is_numeric=True),
        HtmlColumn(
            "CPU cores", lambda process: format_optional(process.cpu_cores, "{:.2f}"), is_numeric=True
        ),
    ]
    return render_table("processes", node.processes, columns, to_csv_record)


def _render_process_name(process: ProcessRow) -> Html:
    culprit_badge = badge("◆ culprit", _CULPRIT_COLOR) if process.is_culprit else ""
    # Prometheus knows a container, which has no one pid.
    pid = muted(f"pid {process.pid or 'unknown'}" if process.pid or not process.pod else "container")
    return tag("div", tag("strong", process.name or "unnamed"), " ", culprit_badge, pid)


def _format_gpu_memory(process: ProcessRow) -> str:
    return UNKNOWN if process.gpu_memory_bytes is None else f"{process.gpu_memory_bytes / 1e9:.1f} GB"


def _to_csv_record(node: NodeOverview, gpu: GpuTile) -> CsvRecord:
    return {
        "node": node.name,
        **gpu.model_dump(exclude={"readings", "flags"}),
        **{metric: gpu.readings.get(metric) for metric in TILE_METRICS},
        "flags": list(dict.fromkeys(flag.label for flag in gpu.flags)),
        "simulated": node.simulated,
    }
