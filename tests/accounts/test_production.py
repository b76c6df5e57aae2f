"""The set-up that docs/access.md describes, with its own variables."""

import re
import subprocess
import sys
import tomllib

import pytest
import requests

from tests.accounts.people import entries
from tests.support.apps import REPOSITORY
from timetravel import conf
from timetravel.accounts.permissions import Permission, may
from timetravel.audit.events import Actor
from timetravel.conf import read_section

MANUAL = (REPOSITORY / "docs/access.md").read_text()
PRODUCTION = dict(re.findall(r"^export (?!TIMETRAVEL_HOME)(\w+)=(\S+)$", MANUAL, re.MULTILINE))
HOST = PRODUCTION["TIMETRAVEL_ALLOWED_HOSTS"]


def test_djangos_deployment_check_is_clean(dashboard):
    dashboard.env |= PRODUCTION
    done = dashboard.run("check", "--deploy")
    clean = "System check identified no issues (0 silenced).\n"
    assert (done.returncode, done.stdout, done.stderr) == (0, clean, "")


def test_behind_a_proxy_it_insists_on_https_and_knows_the_caller(dashboard):
    dashboard.env |= PRODUCTION
    dashboard.serve()

    def get(url, **headers):
        return requests.get(url, headers={"Host": HOST} | headers, allow_redirects=False)

    assert get(f"{dashboard.url}/threads/").headers["Location"] == f"https://{HOST}/threads/"
    assert get(f"{dashboard.url}/healthz").status_code == 200
    proxied = {"X-Forwarded-Proto": "https", "X-Forwarded-For": "10.0.0.1, 192.0.2.7"}
    csrf = get(dashboard.link, **proxied).cookies["timetravel_csrf"]
    proxied |= {"Host": HOST, "Origin": f"https://{HOST}", "Cookie": f"timetravel_csrf={csrf}"}
    form = {"csrfmiddlewaretoken": csrf}
    entered = requests.post(dashboard.link, form, headers=proxied, allow_redirects=False)
    assert entered.headers["Location"] == "/threads/"
    assert "max-age=31536000" in entered.headers["Strict-Transport-Security"]
    assert {cookie.secure for cookie in entered.cookies} == {True}
    assert entries("user.signed_in")[0]["address"] == "192.0.2.7"


@pytest.mark.parametrize("variable", ["TIMETRAVEL_READ_ONLY", "TIMETRAVEL_HTTPS"])
def test_a_misspelt_switch_is_refused_and_not_taken_for_off(dashboard, variable):
    dashboard.env[variable] = "enabled"
    done = dashboard.run("history")
    assert (done.returncode, done.stderr) == (1, f"timetravel: {variable} must be 1 or 0.\n")


def test_the_manuals_settings_are_valid_and_its_defaults_are_the_defaults():
    limits, provider = (
        read_section(conf.Config, tomllib.loads(block)).sign_in
        for block in re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)
    )
    assert (limits, len(provider.oidc.roles)) == (conf.Config().sign_in, 3)


def test_the_manuals_table_of_roles_is_true():
    table = re.search(r"^\| \| viewer.*?\n\n", MANUAL, re.MULTILINE | re.DOTALL)[0]
    head, _, *rows = (line.split("|")[2:-1] for line in table.strip().splitlines())
    actors = [Actor("", "", frozenset({role.strip()})) for role in head]
    stated = {tuple("yes" in cell for cell in row) for row in rows}
    assert stated == {tuple(may(actor, wanted) for actor in actors) for wanted in Permission}


@pytest.mark.slow
def test_inside_another_project_limits_hold_and_its_accounts_stay_its_own(tmp_path):
    command = [sys.executable, "-m", "tests.accounts.project", tmp_path / "project.sqlite"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "checked\n"), done.stderr
