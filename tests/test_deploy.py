"""The files in deploy/, as far as they can be tested without Docker or a cluster.

The Helm chart and the Compose file are rendered by the real tools, and their commands are run locally. The
tests in deploy/ cover the chart's values, and install it in a cluster.
"""

import base64
import importlib.metadata
import json
import re
import shutil
import ssl
import subprocess
import time
import tomllib
from contextlib import ExitStack, suppress

import httpx2
import pytest
import typer
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tailgauge.cli.main import app as collector_commands
from tailgauge_agent.cli import app as agent_commands
from tests.support.agent.exporters import make_http_exporter, make_sdk_spans
from tests.support.cluster import Cluster
from tests.support.kubernetes import CHART
from tests.support.prerequisites import ROOT, require
from tests.support.programs import (
    ANY_PORTS,
    assert_one_line_error,
    eventually,
    free_port,
    run,
    running,
)
from tests.support.prometheus import running_prometheus
from tests.support.service.auth import bearer_header, make_certificates

DEPLOY = ROOT / "deploy"


def get_flags(app, name):
    return {flag for option in typer.main.get_command(app).commands[name].params for flag in option.opts}


@pytest.mark.parametrize(
    ("file", "app", "commands"),
    [
        ("Dockerfile", collector_commands, ["collector"]),
        ("compose.yaml", collector_commands, ["collector", "dashboard"]),
        ("helm/tailgauge/templates/_helpers.tpl", collector_commands, ["collector", "dashboard"]),
        ("helm/tailgauge/templates/collector.yaml", collector_commands, ["collector"]),
        ("helm/tailgauge/templates/dashboard.yaml", collector_commands, ["dashboard"]),
        ("helm/tailgauge/templates/agent.yaml", agent_commands, ["run"]),
    ],
)
def test_the_files_use_flags_that_exist(file, app, commands):
    used_flags = set(re.findall(r"(?<!COPY )(--[a-z-]+)=", (DEPLOY / file).read_text()))

    assert used_flags
    for command in commands:
        assert used_flags <= get_flags(app, command)


def test_the_dockerfile_copies_every_folder_that_the_wheel_includes():
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    package_roots = {package.partition("/")[0] for package in wheel["packages"]}
    copied_folders = set(re.findall(r"^COPY (\S+) \1$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE))

    assert copied_folders >= package_roots | wheel["force-include"].keys()


def read_locked_requirements(path):
    """Return each package's pinned version and hashes, by its name."""
    entries = re.findall(r"^([\w.-]+)==(\S+).*((?:\n +--hash.*)+)", path.read_text(), re.MULTILINE)
    return {name: (version, hashes) for name, version, hashes in entries}


def test_the_agents_image_installs_all_that_it_needs_and_only_from_the_lock_file():
    locked = read_locked_requirements(ROOT / "agents/requirements.lock")
    pending = tomllib.loads((ROOT / "agents/pyproject.toml").read_text())["project"]["dependencies"]
    installs = re.findall(r"pip install (.*)", (DEPLOY / "agent.Dockerfile").read_text())

    assert locked.items() <= read_locked_requirements(ROOT / "requirements.lock").items(), "run make lock"
    while pending:
        requirement = Requirement(pending.pop())
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            version, _ = locked[canonicalize_name(requirement.name)]
            assert version in requirement.specifier
            pending += importlib.metadata.requires(requirement.name) or []
    assert "--require-hashes --requirement /src/requirements.lock" in installs[0]
    assert all("--no-deps" in install for install in installs[1:])


def run_tool(program, *arguments):
    """Run an installed tool, check that it succeeds, and return its output."""
    require(shutil.which(program), program)
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wait_until_serving(program, http, url):
    """Wait until the URL responds with success, and fail if the program exits first."""

    def probe():
        assert program.process.poll() is None, program.output
        with suppress(httpx2.TransportError):
            return http.get(url).is_success

    return eventually(probe)


class FakeKubelet:
    """Prepares the files, variables and arguments of a rendered pod, so that it can run as a local process.

    `files_by_source` has the files of each Secret by its name. The files of the chart's Secrets and
    ConfigMaps are added to it.
    """

    def __init__(self, folder, manifests, files_by_source):
        self._folder = folder
        self._manifests = manifests
        self._files_by_source = files_by_source
        for manifest in manifests:
            if "data" not in manifest:
                continue
            files = manifest["data"]
            if manifest["kind"] == "Secret":
                files = {key: base64.b64decode(text).decode() for key, text in files.items()}
            files_by_source[manifest["metadata"]["name"]] = files

    def get_pod(self, name):
        """Return the pod spec of the Deployment, DaemonSet or Job with this name."""
        [workload] = [
            manifest
            for manifest in self._manifests
            if manifest["metadata"]["name"] == name and "template" in manifest.get("spec", {})
        ]
        return workload["spec"]["template"]["spec"]

    def prepare_command(self, name, replacements):
        """Write a pod's volumes, and return its arguments and environment with `replacements` applied."""
        pod = self.get_pod(name)
        [container] = pod["containers"]
        replacements = replacements | self._write_volumes(name, pod, container)
        pod_fields = {"spec.nodeName": "gpu-07", "status.hostIP": "127.0.0.1"}
        environment = {}
        for variable in container["env"]:
            source = variable.get("valueFrom", {})
            if "secretKeyRef" in source:
                secret = source["secretKeyRef"]
                value = self._files_by_source[secret["name"]][secret["key"]]
            elif "fieldRef" in source:
                value = pod_fields[source["fieldRef"]["fieldPath"]]
                replacements[f"$({variable['name']})"] = value
            else:
                value = apply_replacements(variable["value"], replacements)
            environment[variable["name"]] = value
        return [apply_replacements(argument, replacements) for argument in container["args"]], environment

    def _write_volumes(self, name, pod, container):
        """Write each mounted volume to a folder, and return the folders by mount path."""
        volumes = {volume["name"]: volume for volume in pod.get("volumes", [])}
        folders = {}
        for mount in container.get("volumeMounts", []):
            folder = self._folder / name / mount["name"]
            folder.mkdir(parents=True, exist_ok=True)
            folders[mount["mountPath"]] = str(folder)
            source = volumes[mount["name"]].get("secret") or volumes[mount["name"]].get("configMap")
            if not source:
                continue
            files = self._files_by_source[source.get("secretName") or source["name"]]
            for item in source.get("items") or [{"key": key, "path": key} for key in files]:
                (folder / item["path"]).write_text(files[item["key"]])
        return folders


def apply_replacements(text, replacements):
    """Replace each key of `replacements` in the text with its value, in one pass."""
    if not replacements:
        return text
    pattern = "|".join(map(re.escape, replacements))
    return re.sub(pattern, lambda match: str(replacements[match[0]]), text)


def scrape_as_monitored(manifests, secrets, port, server_name=None):
    """Fetch a local collector's metrics with what the ServiceMonitor gives Prometheus, and return them."""
    [monitor] = [manifest["spec"] for manifest in manifests if manifest["kind"] == "ServiceMonitor"]
    [endpoint] = monitor["endpoints"]
    [service] = [
        manifest
        for manifest in manifests
        if manifest["kind"] == "Service"
        and monitor["selector"]["matchLabels"].items() <= manifest["metadata"]["labels"].items()
    ]
    assert service["metadata"]["labels"][monitor["jobLabel"]] == "tailgauge"
    assert {"name": endpoint["port"], "port": 4318, "targetPort": "http"} in service["spec"]["ports"]

    def read_secret(reference):
        return secrets[reference["name"]][reference["key"]]

    tls = endpoint.get("tlsConfig")
    trust = ssl.create_default_context(cadata=tls and read_secret(tls["ca"]["secret"]))
    with httpx2.Client(verify=trust, timeout=60) as http:
        response = http.get(
            f"{endpoint['scheme']}://127.0.0.1:{port}{endpoint['path']}",
            headers=bearer_header(read_secret(endpoint["authorization"]["credentials"])),
            extensions={"sni_hostname": server_name or tls["serverName"]} if tls else None,
        )
    return response.raise_for_status().text


@pytest.mark.long
def test_the_plain_service_monitor_is_the_charts():
    flags = ["--namespace=tailgauge", "--set=database.secret=db,serviceMonitor.enabled=true"]
    rendered = run_tool(
        "helm", "template", "tailgauge", CHART, *flags, "--show-only=templates/monitoring.yaml"
    )

    plain = yaml.safe_load((DEPLOY / "service-monitor.yaml").read_text())

    assert plain["spec"] == yaml.safe_load(rendered)["spec"]


@pytest.mark.long
@pytest.mark.parametrize("encryption", ["the chart's certificate", "your certificate", "elsewhere"])
def test_the_charts_commands_come_up_from_an_empty_database(tmp_path, database_url, sql, encryption):
    tls, ca_file = make_certificates(tmp_path)
    files = {"tls.crt": tls.certificate, "tls.key": tls.key, "ca.crt": ca_file}
    secrets = {"db": {"url": database_url}, "cert": {key: path.read_text() for key, path in files.items()}}
    values = {"database": {"secret": "db"}, "vllm": {"enabled": True, "image": "vllm", "model": "m"}}
    values |= {"serviceMonitor": {"enabled": True}, "grafanaDashboard": {"enabled": True}}
    if encryption == "elsewhere":
        values["encryptedElsewhere"] = True
    if encryption == "your certificate":
        secrets["idp"] = {"client-secret": "unused"}
        config = '[server]\noidc_issuer = "https://127.0.0.1:1"\noidc_client_id = "a"\n'
        config += 'oidc_people."sub:a" = "admin"'
        values |= {"tls": {"secret": "cert"}, "dashboard": {"oidcSecret": "idp"}, "config": config}
    (tmp_path / "values.json").write_text(json.dumps(values))
    run_tool("helm", "lint", "--strict", CHART, "--values", tmp_path / "values.json")
    rendered = run_tool("helm", "template", "tg", CHART, "--values", tmp_path / "values.json")
    manifests = list(filter(None, yaml.safe_load_all(rendered)))
    kubelet = FakeKubelet(tmp_path, manifests, secrets)
    scheme = "http" if encryption == "elsewhere" else "https"
    tokens = secrets["tg-tokens"]
    assert ("tg-tls" in secrets) == (encryption == "the chart's certificate")
    trust = ssl.create_default_context(cadata=secrets.get("tg-tls", secrets["cert"])["ca.crt"])
    trust.verify_flags |= ssl.VERIFY_X509_STRICT  # As from Python 3.13 on.
    assert kubelet.get_pod("tg-agent")["hostPID"]

    with ExitStack() as stack:
        http = stack.enter_context(httpx2.Client(verify=trust, timeout=60))

        def start(name, program, replacements):
            """Start a pod's command, and wait until its HTTP probes succeed."""
            arguments, environment = kubelet.prepare_command(name, replacements)
            started = stack.enter_context(running(tmp_path, program, *arguments, environment=environment))
            for kind, probe in kubelet.get_pod(name)["containers"][0].items():
                if kind.endswith("Probe") and "httpGet" in probe:
                    request = probe["httpGet"]
                    port = (replacements.get("=4318") or replacements["=8501"]).removeprefix("=")
                    url = f"{request['scheme'].lower()}://127.0.0.1:{port}{request['path']}"
                    wait_until_serving(started, http, url)
            return started

        arguments, environment = kubelet.prepare_command("tg-migrate", {})
        assert run("tailgauge", *arguments, environment=environment).returncode == 0
        first_port = free_port()
        second_port = free_port()
        dashboard_port = free_port()
        for port in (first_port, second_port):
            start("tg-collector", "tailgauge", {"=4318": f"={port}", "=4317": "=0"})
        service = {"tg-collector.default.svc:4318": f"127.0.0.1:{first_port}"}
        agent = start("tg-agent", "tailgauge-agent", service | {"=14318": "=0", "=14317": "=0"})
        start("tg-dashboard", "tailgauge", service | {"=8501": f"={dashboard_port}"})

        assert make_http_exporter(agent).export(make_sdk_spans(3)).name == "SUCCESS"
        eventually(lambda: sql("SELECT count(*) FROM requests") == [(3,)])
        summary = f"{scheme}://127.0.0.1:{second_port}/api/v1/summary"
        assert http.get(summary).status_code == 401
        response = http.get(summary, headers=bearer_header(tokens["read"]))
        assert response.json()["deployments"][0]["requests"] == 3
        signed_in = http.post(f"{scheme}://127.0.0.1:{dashboard_port}/login", data={"token": tokens["admin"]})
        assert signed_in.status_code == 303
        # A certificate of your own names the Service too, which the tests' certificate does not.
        server_name = "127.0.0.1" if encryption == "your certificate" else None
        page = scrape_as_monitored(manifests, secrets, first_port, server_name)
        assert 'tailgauge_spans_total{result="stored"} 3.0' in page
    assert secrets["tg-grafana-dashboard"] == {
        "tailgauge.json": (CHART / "grafana-dashboard.json").read_text()
    }
    assert [path.name for path in (tmp_path / "tg-agent/tokens").iterdir()] == ["ingest"]
    assert {path.name for path in tmp_path.glob("tg-agent/tls/*")} <= {"ca.crt"}


@pytest.mark.long
def test_without_agents_the_chart_follows_a_prometheus_whose_secret_only_the_collector_has(
    tmp_path, database_url
):
    cluster = Cluster(replicas=1, seconds=600, start_seconds=int(time.time()) - 900, events=(), cpus=1)
    with running_prometheus(tmp_path, cluster.build_series()) as url, ExitStack() as stack:
        values = {
            "database": {"secret": "db"},
            "encryptedElsewhere": True,
            "agent": {"enabled": False},
            "config": f'[[prometheus]]\nurl = "{url}"\ntoken = {{ env = "PROMETHEUS_SECRET" }}',
            "collector": {"extraEnv": [{"name": "PROMETHEUS_SECRET", "value": "unchecked"}]},
        }
        (tmp_path / "values.json").write_text(json.dumps(values))
        rendered = run_tool("helm", "template", "tg", CHART, "--values", tmp_path / "values.json")
        secrets = {"db": {"url": database_url}}
        kubelet = FakeKubelet(tmp_path, list(filter(None, yaml.safe_load_all(rendered))), secrets)
        port, dashboard_port = free_port(), free_port()
        replacements = {"=4318": f"={port}", "=4317": "=0", "=8501": f"={dashboard_port}"}
        replacements["tg-collector.default.svc:4318"] = f"127.0.0.1:{port}"
        http = stack.enter_context(
            httpx2.Client(headers=bearer_header(secrets["tg-tokens"]["read"]), timeout=60)
        )
        for name, probe in [
            ("collector", f"{port}/readyz"),
            ("dashboard", f"{dashboard_port}/_stcore/health"),
        ]:
            arguments, environment = kubelet.prepare_command(f"tg-{name}", replacements)
            program = stack.enter_context(running(tmp_path, "tailgauge", *arguments, environment=environment))
            wait_until_serving(program, http, f"http://127.0.0.1:{probe}")

        [deployment] = eventually(
            lambda: http.get(f"http://127.0.0.1:{port}/api/v1/summary").json()["deployments"]
        )

    assert (deployment["name"], deployment["counted_from"]) == ("llm/chat", "metrics")
    assert not re.search("DaemonSet|hostPID|hostNetwork|hostPath", rendered)


@pytest.mark.long
def test_compose_publishes_on_another_address_only_once_encryption_is_stated(tmp_path):
    secrets = [
        "POSTGRES_PASSWORD",
        "TAILGAUGE_ADMIN_TOKEN",
        "TAILGAUGE_INGEST_TOKEN",
        "TAILGAUGE_COOKIE_SECRET",
    ]

    def configure(*lines):
        """Return the published address, and the containers' value of the encryption variable."""
        (tmp_path / ".env").write_text("\n".join([*(f"{name}=secret" for name in secrets), *lines]))
        files = ["--file", DEPLOY / "compose.yaml", "--env-file", tmp_path / ".env"]
        services = json.loads(run_tool("docker-compose", *files, "config", "--format=json"))["services"]
        [address] = {port["host_ip"] for service in services.values() for port in service.get("ports", [])}
        [stated] = {services[name]["environment"][variable] for name in ("collector", "dashboard")}
        return address, stated

    variable = "TAILGAUGE_ENCRYPTED_ELSEWHERE"
    assert configure() == ("127.0.0.1", "true")
    assert configure("TAILGAUGE_ADDRESS=0.0.0.0", f"{variable}=true") == ("0.0.0.0", "true")
    _, stated = configure("TAILGAUGE_ADDRESS=0.0.0.0")
    environment = {variable: stated, "TAILGAUGE_DATABASE_URL": "postgresql://127.0.0.1:1/none"}
    result = run("tailgauge", "collector", "--host=0.0.0.0", *ANY_PORTS, environment=environment)
    assert "in clear text" in assert_one_line_error(result)


def test_compose_nests_no_required_variable():
    """Compose 2 demands such a variable even where the outer one does not use it."""
    assert not re.search(r"\$\{[^}]*\$\{\w+:?\?", (DEPLOY / "compose.yaml").read_text())


@pytest.mark.long
def test_the_compose_files_commands_come_up_from_an_empty_database(tmp_path, database_url):
    # Create .env with the commands that the guide shows.
    recipe = re.search(
        r"^for name in .*?\.env$", (ROOT / "docs/guides/deploying.md").read_text(), re.M | re.S
    )[0]
    subprocess.run(["sh", "-c", recipe], cwd=tmp_path, check=True)
    files = ["--file", DEPLOY / "compose.yaml", "--env-file", tmp_path / ".env"]
    services = json.loads(run_tool("docker-compose", *files, "config", "--format=json"))["services"]
    port = free_port()
    dashboard_port = free_port()
    replacements = {
        "/etc/tailgauge": DEPLOY / "config",
        "postgresql://tailgauge@postgres:5432/tailgauge": database_url,
        "collector:4318": f"127.0.0.1:{port}",
    }

    def start(name, *flags):
        environment = {
            key: apply_replacements(value, replacements)
            for key, value in services[name]["environment"].items()
        }
        arguments = [apply_replacements(argument, replacements) for argument in services[name]["command"]]
        return running(tmp_path, "tailgauge", *arguments, *flags, environment=environment)

    with start("collector", f"--port={port}", "--grpc-port=0") as collector, httpx2.Client() as http:
        wait_until_serving(collector, http, f"http://127.0.0.1:{port}/readyz")
        with start("dashboard", f"--port={dashboard_port}") as dashboard:
            wait_until_serving(dashboard, http, f"http://127.0.0.1:{dashboard_port}/_stcore/health")
            token = services["collector"]["environment"]["TAILGAUGE_ADMIN_TOKEN"]
            assert (
                http.post(f"http://127.0.0.1:{dashboard_port}/login", data={"token": token}).status_code
                == 303
            )
