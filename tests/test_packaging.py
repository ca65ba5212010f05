import os
import subprocess
import sys
import tomllib
import zipfile

from tests.support.needs import ROOT


def wheel_of(project, folder):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=project, check=True
    )
    return zipfile.ZipFile(next(folder.glob("*.whl")))


def test_the_wheel_finds_its_migrations_examples_and_styles_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    wheel_of(ROOT, tmp_path).extractall(site)
    script = (
        "from tailgauge.bundled import bundled_folder as f; print(f('migrations'), f('examples'), sep='\\n')"
    )

    output = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(site)}, text=True
    )

    migrations, examples = (site / os.path.relpath(line, site) for line in output.splitlines())
    assert site in migrations.resolve().parents
    assert (migrations / "versions/0001_first_schema.py").exists()
    assert (examples / "vllm-cpu/spans.otlp.jsonl.gz").exists()
    assert (site / "tailgauge_dashboard/parts/styles.css").exists()


def test_the_slim_agent_holds_only_itself_and_asks_for_nothing_new(tmp_path):
    names = wheel_of(ROOT / "agents", tmp_path).namelist()
    whole, slim = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "agents")
    )

    assert {name.split("/")[0] for name in names} == {
        "tailgauge_agent",
        f"tailgauge_agent-{whole['version']}.dist-info",
    }
    assert set(slim["dependencies"]) < set(whole["dependencies"])
