"""Running the `timetravel` script, and talking to its server."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

from timetravel.accounts.tokens import create_token
from timetravel.accounts.users import issue_link, set_roles
from timetravel.audit.events import SHELL

SCRIPT = str(Path(sys.executable).with_name("timetravel"))


def wait_for(find, timeout=60):
    """The first truthy result. The limit only ends a hang; it measures nothing."""
    deadline, pause = time.monotonic() + timeout, 0.02
    while not (found := find()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
        pause = min(pause * 1.2, 0.1)  # asking a server costs it and the test some CPU
    return found


class Dashboard:
    def __init__(self, archive_url, folder, script=SCRIPT):
        self.folder, self.script, self.process = folder, script, None
        self.env = os.environ | {"TIMETRAVEL_HOME": str(folder / "home")}
        self.env |= {"TIMETRAVEL_DATABASE_URL": archive_url} if archive_url else {}
        del self.env["DJANGO_SETTINGS_MODULE"]
        self._token = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop(signal.SIGKILL)

    def run(self, *arguments):
        command = [self.script, *map(str, arguments)]
        return subprocess.run(
            command, env=self.env, cwd=self.folder, capture_output=True, text=True, timeout=120
        )

    def serve(self, *arguments, command="serve"):
        self.log = self.folder / "server.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [self.script, command, *map(str, arguments), "--port", "0"],
                env=self.env,
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )
        wait_for(lambda: "Serving on" in self.log.read_text() or self.process.poll() is not None)
        output = self.log.read_text()
        assert "Serving on" in output, output
        self.url = re.search(r"Serving on (\S+)/", output)[1]
        self.link = (re.findall(r"http\S+/sign-in/\S+", output) or [None])[0]
        return self

    def link_for(self, *roles, name=None):
        """A new sign-in link, since each works once."""
        user = set_roles(actor=SHELL, name=name or "-".join(roles), roles=roles)
        return f"{self.url}/sign-in/{issue_link(actor=SHELL, user=user)}/"

    def stop(self, how=signal.SIGTERM):
        if self.process:
            self.process.send_signal(how)
            return self.process.wait(60)
        return None

    @property
    def token(self):
        self._token = self._token or create_token(actor=SHELL, name="tester", role="admin")
        return self._token

    def api(self, path, body=None, **headers):
        """The status and the JSON reply. A body makes it a POST."""
        headers = {
            "Authorization": f"Bearer {self.token}",
            "Content-Type": "application/json",
        } | headers
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/api/v1/{path}", data, headers)
        try:
            with urllib.request.urlopen(request, timeout=60) as reply:
                return reply.status, json.load(reply)
        except urllib.error.HTTPError as error:
            with error:
                return error.code, json.load(error)

    def open_reviews(self):
        return self.api("reviews/?status=open")[1]["results"]

    def outcome(self, run_id):
        def ended():
            run = self.api(f"runs/{run_id}/")[1]
            return run if run["status"] not in ("queued", "running") else None

        return wait_for(ended)
