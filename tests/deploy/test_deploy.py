"""No container runs here. The files are checked by their own tools, and the commands as plain processes."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.cluster import NEXTCELL

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
RULES = yaml.safe_load((ROOT / "deploy/alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((ROOT / "deploy/grafana/nextcell.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


def run(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"there is no {program} on the PATH")
    ended = subprocess.run([program, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def test_compose_takes_the_file_and_every_port_is_on_loopback():
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if compose[0] == "docker" and "compose" not in run("docker", "--help"):
        pytest.skip("this docker has no Compose")
    assert set(run(*compose, "--profile", "gpu", "config", "--services").split()) == SERVICES.keys()
    assert {port.split(":")[0] for service in SERVICES.values() for port in service.get("ports", ())} == {
        "127.0.0.1"
    }
    mounts = [volume.split(":")[0] for service in SERVICES.values() for volume in service["volumes"]]
    assert all((ROOT / mount).is_file() for mount in mounts if mount.startswith("."))


def test_prometheus_takes_the_rules_and_the_dashboards_queries(tmp_path):
    run("promtool", "check", "config", "deploy/prometheus.yml")
    run("promtool", "test", "rules", "tests/deploy/alerts_test.yml")
    rules = [{"record": f"panel_{number}", "expr": query} for number, query in enumerate(QUERIES)]
    (tmp_path / "panels.yml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    run("promtool", "check", "rules", tmp_path / "panels.yml")


def test_the_docs_explain_each_alert():
    table = (ROOT / "docs/operations.md").read_text().partition("| Alert |")[2].partition("\n\n")[0]
    assert re.findall(r"^\| `(\w+)`", table, re.MULTILINE) == [rule["alert"] for rule in RULES]


def test_the_services_work_together_and_give_every_metric_that_is_queried(cluster, tmp_path, monkeypatch):
    here = {
        "BROKERS": cluster.kafka.brokers,
        "PREFIX": cluster.kafka.prefix,
        "MODELS": str(tmp_path / "models"),
    }
    here |= {"METRICS_HOST": "127.0.0.1", "METRICS_PORT": "0", "SET": "steps=100"}
    for name, value in (
        SERVICES["worker-1"]["environment"] | {f"NEXTCELL_{k}": v for k, v in here.items()}
    ).items():
        monkeypatch.setenv(name, value)
    first, second, retrainer, _ = (
        cluster.start(NEXTCELL, *SERVICES[name]["command"], *["--speed", 60] * (name == "simulator"))
        for name in ("worker-1", "worker-2", "retrainer", "simulator")
    )
    cluster.produce([(b"p", b"broken")])
    for worker in (first, second):
        worker.until(
            lambda worker=worker: worker.metric("nextcell_labels_total", decision="prediction") > 0, 180
        )
    assert first.get("healthz") == first.get("readyz") == (200, "ok\n")

    exposed = first.get("metrics")[1] + second.get("metrics")[1]
    for query in QUERIES + [rule["expr"] for rule in RULES]:
        for name, selector in re.findall(r"((?:nextcell|process)_\w+)(\{.*?\})?", query):
            samples = "".join(re.findall(rf"^{name}[{{ ].*", exposed, re.MULTILINE))
            assert samples, name
            assert all(label in samples for label in re.findall(r'\b(?!job)\w+="\w+"', selector)), query
    for process in (first, second, retrainer):
        process.stop()
        assert {tuple(json.loads(line)) for line in process.log.splitlines()} == {
            ("time", "level", "logger", "message")
        }
