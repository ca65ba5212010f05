"""`tailgauge explain`, `evidence` and `baseline`."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from tailgauge.cli.printout import print_baselines, print_explanations
from tailgauge.client import Client
from tailgauge.model.baselines import Action, BaselineChange
from tailgauge.model.bundles import bundle_file_name
from tailgauge.model.explanations import Explanations
from tailgauge.model.names import clean_name
from tailgauge_agent.errors import TailgaugeError


def run_explain(given: str, paths: Sequence[Path], url: str, as_json: bool) -> None:
    given = clean_name(given)
    if paths:
        explanations = _explain_from(paths, given)
    else:
        with closing(Client(url)) as client:
            explanations = client.explain(given)
    if as_json:
        print(explanations.model_dump_json(indent=2))
    else:
        print_explanations(explanations)


def _explain_from(paths: Sequence[Path], given: str) -> Explanations:
    # Asking a collector should not wait for the analysis to load.
    from tailgauge.analysis.recording import explain_recorded
    from tailgauge.cli.analyze import read_recording
    from tailgauge.readers.smi_times import LogFacts

    requests, series, _, manifest = read_recording(paths, LogFacts())
    explanations = explain_recorded(given, requests, series, manifest)
    if not explanations.requests:
        raise TailgaugeError(f"no request in these files has the trace id or request id {given!r}")
    return explanations


def run_evidence(incident_id: int, output: Path | None, real_names: bool, url: str) -> None:
    with closing(Client(url)) as client:
        bundle = client.evidence(incident_id, pseudonyms=not real_names)
    path = output or Path(bundle_file_name(incident_id, pseudonyms=not real_names))
    try:
        path.touch(0o600 if real_names else 0o666, exist_ok=False)
        path.write_bytes(bundle)
    except FileExistsError:
        raise TailgaugeError(f"{path} exists already; choose another --output") from None
    except OSError as error:
        raise TailgaugeError(f"cannot write {path}: {error.strerror}") from None
    names = (
        "all real names" if real_names else "pseudonyms for all but the replica, its machine and any culprit"
    )
    print(f"Wrote {path}, with {names}. Unpack it and open index.html.")


def run_baseline(
    action: Action | None, deployment: str | None, replica: str | None, url: str, as_json: bool
) -> None:
    deployment, replica = (name and clean_name(name) for name in (deployment, replica))
    with closing(Client(url)) as client:
        if action is None:
            baselines = client.baselines(deployment, replica)
        elif deployment is None:
            raise TailgaugeError(f"say which deployment to {action}; `tailgauge baseline show` lists them")
        else:
            baselines = client.change_baselines(
                BaselineChange(action=action, deployment=deployment, replica=replica)
            )
    if as_json:
        print(baselines.model_dump_json(indent=2))
    else:
        print_baselines(baselines)
