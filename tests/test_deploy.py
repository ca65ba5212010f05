"""deploy/, as far as it can be tried without Docker or a cluster."""

import base64
import json
import re
import shutil
import ssl
import subprocess
from contextlib import ExitStack, suppress

import httpx
import pytest
import typer
import yaml
from cryptography import x509
from starlette.responses import JSONResponse

from tailgauge.cli.main import app as collector_commands
from tailgauge_agent.cli import app as agent_commands
from tests.support.access import bearer, certificates
from tests.support.exporters import http_exporter, sdk_spans
from tests.support.needs import ROOT, need
from tests.support.programs import ANY_PORTS, eventually, free_port, one_line_error, run, running, serving_app

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/tailgauge"


def flags_of(app, name):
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
def test_they_use_flags_that_exist(file, app, commands):
    used = set(re.findall(r"(?<!COPY )(--[a-z-]+)=", (DEPLOY / file).read_text()))

    assert used
    for command in commands:
        assert used <= flags_of(app, command)


def output_of(program, *arguments):
    need(shutil.which(program), program)
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def answers(program, http, url):
    def probe():
        assert program.process.poll() is None, program.output
        with suppress(httpx.TransportError):
            return http.get(url).is_success

    return eventually(probe)


class Cluster:
    """Gives a pod's container its files and variables, as a kubelet would. Only paths and ports differ."""

    def __init__(self, folder, objects, secrets):
        self._folder, self._objects, self._files = folder, objects, secrets
        for one in objects:
            decode = (lambda text: base64.b64decode(text).decode()) if one["kind"] == "Secret" else str
            if "data" in one:
                secrets[one["metadata"]["name"]] = {key: decode(text) for key, text in one["data"].items()}

    def pod(self, name):
        [pod] = [
            one for one in self._objects if one["metadata"]["name"] == name and "template" in one["spec"]
        ]
        return pod["spec"]["template"]["spec"]

    def command(self, name, changes):
        pod, changes = self.pod(name), dict(changes)
        [container] = pod["containers"]
        volumes = {one["name"]: one for one in pod.get("volumes", [])}
        for mount in container.get("volumeMounts", []):
            (folder := self._folder / name / mount["name"]).mkdir(parents=True, exist_ok=True)
            changes[mount["mountPath"]] = str(folder)
            source = volumes[mount["name"]].get("secret") or volumes[mount["name"]].get("configMap")
            files = self._files[source.get("secretName") or source["name"]] if source else {}
            for item in (source or {}).get("items") or [{"key": key, "path": key} for key in files]:
                (folder / item["path"]).write_text(files[item["key"]])
        fields, environment = {"spec.nodeName": "gpu-07", "status.hostIP": "127.0.0.1"}, {}
        for one in container["env"]:
            source = one.get("valueFrom", {})
            if secret := source.get("secretKeyRef"):
                environment[one["name"]] = self._files[secret["name"]][secret["key"]]
            elif source:
                environment[one["name"]] = changes[f"$({one['name']})"] = fields[
                    source["fieldRef"]["fieldPath"]
                ]
            else:
                environment[one["name"]] = changed(one["value"], changes)
        return [changed(one, changes) for one in container["args"]], environment


def changed(text, changes):
    return re.sub("|".join(map(re.escape, changes)) or "$^", lambda found: str(changes[found[0]]), text)


@pytest.mark.long
@pytest.mark.parametrize("encryption", ["the chart's certificate", "your certificate", "elsewhere"])
def test_the_charts_commands_come_up_from_an_empty_database(tmp_path, database_url, sql, encryption):
    tls, ca_file = certificates(tmp_path)
    files = {"tls.crt": tls.certificate, "tls.key": tls.key, "ca.crt": ca_file}
    secrets = {"db": {"url": database_url}, "cert": {key: path.read_text() for key, path in files.items()}}
    values = {"database": {"secret": "db"}, "vllm": {"enabled": True, "image": "vllm", "model": "m"}}
    if encryption == "elsewhere":
        values["encryptedElsewhere"] = True
    if encryption == "your certificate":
        secrets["idp"] = {"client-secret": "unused"}
        config = '[server]\noidc_issuer = "https://127.0.0.1:1"\noidc_client_id = "a"\n'
        config += 'oidc_people."sub:a" = "admin"'
        values |= {"tls": {"secret": "cert"}, "dashboard": {"oidcSecret": "idp"}, "config": config}
    (tmp_path / "values.json").write_text(json.dumps(values))
    output_of("helm", "lint", "--strict", CHART, "--values", tmp_path / "values.json")
    rendered = output_of("helm", "template", "tg", CHART, "--values", tmp_path / "values.json")
    cluster = Cluster(tmp_path, list(filter(None, yaml.safe_load_all(rendered))), secrets)
    scheme, tokens = "http" if encryption == "elsewhere" else "https", secrets["tg-tokens"]
    assert ("tg-tls" in secrets) == (encryption == "the chart's certificate")
    trust = ssl.create_default_context(cadata=secrets.get("tg-tls", secrets["cert"])["ca.crt"])
    trust.verify_flags |= ssl.VERIFY_X509_STRICT  # As from Python 3.13 on.
    assert cluster.pod("tg-agent")["hostPID"]

    with ExitStack() as stack:
        http = stack.enter_context(httpx.Client(verify=trust, timeout=60))

        def start(name, program, changes):
            arguments, environment = cluster.command(name, changes)
            started = stack.enter_context(running(tmp_path, program, *arguments, environment=environment))
            for kind, probe in cluster.pod(name)["containers"][0].items():
                if kind.endswith("Probe") and (get := probe.get("httpGet")):
                    port = changes.get("=4318") or changes["=8501"]
                    answers(started, http, f"{get['scheme'].lower()}://127.0.0.1:{port[1:]}{get['path']}")
            return started

        arguments, environment = cluster.command("tg-migrate", {})
        assert run("tailgauge", *arguments, environment=environment).returncode == 0
        first, second, pages = free_port(), free_port(), free_port()
        for port in (first, second):
            start("tg-collector", "tailgauge", {"=4318": f"={port}", "=4317": "=0"})
        service = {"tg-collector.default.svc:4318": f"127.0.0.1:{first}"}
        agent = start("tg-agent", "tailgauge-agent", service | {"=14318": "=0", "=14317": "=0"})
        start("tg-dashboard", "tailgauge", service | {"=8501": f"={pages}"})

        assert http_exporter(agent).export(sdk_spans(3)).name == "SUCCESS"
        eventually(lambda: sql("SELECT count(*) FROM requests") == [(3,)])
        summary = f"{scheme}://127.0.0.1:{second}/api/v1/summary"
        assert http.get(summary).status_code == 401
        assert http.get(summary, headers=bearer(tokens["read"])).json()["deployments"][0]["requests"] == 3
        signed_in = http.post(f"{scheme}://127.0.0.1:{pages}/login", data={"token": tokens["admin"]})
        assert signed_in.status_code == 303
    assert [path.name for path in (tmp_path / "tg-agent/tokens").iterdir()] == ["ingest"]
    assert {path.name for path in tmp_path.glob("tg-agent/tls/*")} <= {"ca.crt"}


@pytest.mark.long
def test_the_charts_certificate_names_its_services_and_is_kept_through_an_upgrade(tmp_path):
    installed = {}
    kinds = {
        "v1": ["Secret", "ConfigMap", "Service"],
        "apps/v1": ["Deployment", "DaemonSet"],
        "policy/v1": ["PodDisruptionBudget"],
    }
    groups = [
        {"name": group, "versions": [{"groupVersion": f"{group}/v1", "version": "v1"}]}
        for group in ("apps", "policy")
    ]
    discovery = {
        "/version": {"major": "1", "minor": "33", "gitVersion": "v1.33.0"},
        "/api": {"versions": ["v1"]},
        "/apis": {"groups": groups},
    }
    for version, names in kinds.items():
        resources = [{"name": f"{kind.lower()}s", "kind": kind, "namespaced": True} for kind in names]
        discovery[f"/apis/{version}".replace("/apis/v1", "/api/v1")] = {
            "groupVersion": version,
            "resources": resources,
        }

    async def kubernetes(scope, receive, send):
        """As much of its API as rendering with `lookup` needs."""
        reply = (discovery | installed).get(scope["path"])
        missing = {
            "kind": "Status",
            "apiVersion": "v1",
            "status": "Failure",
            "reason": "NotFound",
            "code": 404,
        }
        await JSONResponse(reply or missing, 200 if reply else 404)(scope, receive, send)

    def render_secrets():
        flags = ["--namespace=ml", "--set=database.secret=db", "--dry-run=server", f"--kubeconfig={config}"]
        flags += [
            "--is-upgrade",
            f"--kube-apiserver={url}",
            "--disable-openapi-validation",
        ]  # The stand-in has no schemas.
        rendered = output_of("helm", "template", "tg", CHART, *flags)
        return {
            one["metadata"]["name"]: one
            for one in yaml.safe_load_all(rendered)
            if one and one["kind"] == "Secret"
        }

    (config := tmp_path / "kubeconfig").touch(0o600)
    with serving_app(kubernetes) as url:
        first = render_secrets()
        assert set(first) == {"tg-tls", "tg-tokens"}
        assert render_secrets()["tg-tls"] != first["tg-tls"]
        installed |= {f"/api/v1/namespaces/ml/secrets/{name}": secret for name, secret in first.items()}
        assert render_secrets() == first

    certificate = x509.load_pem_x509_certificate(base64.b64decode(first["tg-tls"]["data"]["tls.crt"]))
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert {"tg-collector.ml.svc", "tg-dashboard.ml.svc"} <= set(names.get_values_for_type(x509.DNSName))


@pytest.mark.long
def test_compose_publishes_on_another_address_only_once_encryption_is_stated(tmp_path):
    secrets = [
        "POSTGRES_PASSWORD",
        "TAILGAUGE_ADMIN_TOKEN",
        "TAILGAUGE_INGEST_TOKEN",
        "TAILGAUGE_COOKIE_SECRET",
    ]

    def configure(*lines):
        """Returns the published addresses, and what the containers are told of encryption."""
        (tmp_path / ".env").write_text("\n".join([*(f"{name}=secret" for name in secrets), *lines]))
        files = ["--file", DEPLOY / "compose.yaml", "--env-file", tmp_path / ".env"]
        services = json.loads(output_of("docker-compose", *files, "config", "--format=json"))["services"]
        [address] = {port["host_ip"] for service in services.values() for port in service.get("ports", [])}
        [stated] = {services[name]["environment"][variable] for name in ("collector", "dashboard")}
        return address, stated

    variable = "TAILGAUGE_ENCRYPTED_ELSEWHERE"
    assert configure() == ("127.0.0.1", "true")
    assert configure("TAILGAUGE_ADDRESS=0.0.0.0", f"{variable}=true") == ("0.0.0.0", "true")
    _, stated = configure("TAILGAUGE_ADDRESS=0.0.0.0")
    environment = {variable: stated, "TAILGAUGE_DATABASE_URL": "postgresql://127.0.0.1:1/none"}
    refused = run("tailgauge", "collector", "--host=0.0.0.0", *ANY_PORTS, environment=environment)
    assert "in clear text" in one_line_error(refused)


def test_compose_nests_no_required_variable():
    """Compose 2 demands such a variable even where the outer one does not use it."""
    assert not re.search(r"\$\{[^}]*\$\{\w+:?\?", (DEPLOY / "compose.yaml").read_text())


@pytest.mark.long
def test_the_compose_files_commands_come_up_from_an_empty_database(tmp_path, database_url):
    # The manual's own recipe.
    recipe = re.search(r"^for name in .*?\.env$", (ROOT / "docs/deploying.md").read_text(), re.M | re.S)[0]
    subprocess.run(["sh", "-c", recipe], cwd=tmp_path, check=True)
    files = ["--file", DEPLOY / "compose.yaml", "--env-file", tmp_path / ".env"]
    services = json.loads(output_of("docker-compose", *files, "config", "--format=json"))["services"]
    port, pages = free_port(), free_port()
    changes = {
        "/etc/tailgauge": DEPLOY / "config",
        "postgresql://tailgauge@postgres:5432/tailgauge": database_url,
        "collector:4318": f"127.0.0.1:{port}",
    }

    def start(name, *flags):
        environment = {key: changed(value, changes) for key, value in services[name]["environment"].items()}
        arguments = [changed(one, changes) for one in services[name]["command"]]
        return running(tmp_path, "tailgauge", *arguments, *flags, environment=environment)

    with start("collector", f"--port={port}", "--grpc-port=0") as collector, httpx.Client() as http:
        answers(collector, http, f"http://127.0.0.1:{port}/readyz")
        with start("dashboard", f"--port={pages}") as dashboard:
            answers(dashboard, http, f"http://127.0.0.1:{pages}/_stcore/health")
            token = services["collector"]["environment"]["TAILGAUGE_ADMIN_TOKEN"]
            assert http.post(f"http://127.0.0.1:{pages}/login", data={"token": token}).status_code == 303
