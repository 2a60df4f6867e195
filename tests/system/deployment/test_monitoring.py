"""The alert rules and the dashboard, by Prometheus's own tool."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

SHIPPED = Path(__file__).parents[3] / "deploy" / "monitoring"

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, cwd=SHIPPED)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_fires_when_it_should_and_not_before():
    promtool("check", "rules", "alerts.yml")
    promtool("test", "rules", "alerts_test.yml")
    alerts = re.findall(r"alert: (\w+)", (SHIPPED / "alerts.yml").read_text())
    tested = re.findall(r"alertname: (\w+)", (SHIPPED / "alerts_test.yml").read_text())
    assert alerts and set(alerts) == set(tested)


def test_the_dashboards_queries_are_sound(tmp_path):
    panels = json.loads((SHIPPED / "dashboard.json").read_text())["panels"]
    queries = [re.sub(r"\$__\w+", "5m", each["expr"]) for p in panels for each in p["targets"]]
    rules = [{"record": f"query:{number}", "expr": each} for number, each in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    assert rules
    promtool("check", "rules", tmp_path / "rules.yml")
