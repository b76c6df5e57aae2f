import subprocess
import sys
import urllib.request
import zipfile

import pytest

from tests.support.apps import REPOSITORY
from tests.support.dashboards import Dashboard

pytestmark = pytest.mark.slow


def test_the_wheel_serves_its_own_templates_and_static_files(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, REPOSITORY]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "installed")
    template = tmp_path / "installed/timetravel/templates/timetravel/accounts/sign_in.html"
    template.write_text(template.read_text().replace("<h1>", "<h1>From the wheel: "))
    with Dashboard(None, tmp_path) as dashboard:
        dashboard.env["PYTHONPATH"] = str(tmp_path / "installed")
        dashboard.serve()
        for path, text in (
            ("/", "From the wheel: Sign in"),
            ("/static/timetravel/timetravel.css", "--accent"),
            ("/static/timetravel/vendor/htmx.LICENSE", "Permission"),
        ):
            with urllib.request.urlopen(dashboard.url + path) as reply:
                assert text in reply.read().decode()
