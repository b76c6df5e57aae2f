"""The example service and a real dashboard, each in a process of its own."""

import json
import re
import shutil
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest
from langgraph.checkpoint.sqlite import SqliteSaver

from tests.monitoring.notifications.receivers import SECRET
from tests.support.apps import REPOSITORY
from tests.support.dashboards import wait_for
from timetravel.accounts.tokens import create_token
from timetravel.audit.events import SHELL
from timetravel.models.monitoring import Delivery

pytestmark = pytest.mark.slow

EXAMPLE = REPOSITORY / "examples" / "chat_service"
EDIT = {"type": "edit", "edited_action": {"name": "refund", "args": {"amount": 25}}}
REPLIES = ["A colleague will check this refund.", "Refunded 25 to your card ending 1881."]


@contextmanager
def service(dashboard, listener, **env):
    command = [sys.executable, "-m", "uvicorn", "service:app", "--fd", str(listener.fileno())]
    env = dashboard.env | {"CHAT_DASHBOARD": dashboard.url} | env
    with subprocess.Popen(
        command, cwd=dashboard.folder, env=env, pass_fds=[listener.fileno()]
    ) as process:
        try:
            yield
        finally:
            process.kill()


def call(url, text=None):
    body = text and json.dumps({"text": text}).encode()
    headers = {"X-User": "u-2", "Content-Type": "application/json"}
    try:
        with urllib.request.urlopen(urllib.request.Request(url, body, headers), timeout=120) as got:
            return json.load(got)
    except urllib.error.HTTPError as error:
        with error:
            return error.code


@pytest.mark.parametrize("mode", ["executor", "hand-over"])
def test_the_customer_gets_the_reply(dashboard, mode):
    folder = dashboard.folder
    for name in ("agent.py", "service.py"):
        shutil.copy(EXAMPLE / name, folder)
    with SqliteSaver.from_conn_string(str(folder / "chat.db")) as saver:
        saver.setup()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = re.sub(r"http://[\d.:]+", url, (EXAMPLE / f"{mode}.toml").read_text())
        (folder / "timetravel.toml").write_text(config)
        token = create_token(actor=SHELL, name="chat", role="application", sources=["chat"])
        dashboard.env |= {"CHAT_SECRET": SECRET, "CHAT_TOKEN": token, "CHAT_MODE": mode}
        dashboard.serve()
        chat = f"{url}/chats/1"
        # In executor mode the feed is read only at start-up, so the reply is the webhook's.
        with service(dashboard, listener, CHAT_POLL="3600" if mode == "executor" else "0.1"):
            assert call(chat, "Please refund 40") == REPLIES[:1]
            assert call(chat, "Hello?") == 409
            assert call(f"{url}/timetravel", "unsigned") == 401
            [review] = dashboard.open_reviews()
            answer = {"answer": {"decisions": [EDIT]}}
            status, reply = dashboard.api(f"reviews/{review['id']}/decision/", answer)
            assert status == 202, reply
            assert dashboard.outcome(reply["run"]["id"])["status"] == "succeeded"
            assert wait_for(lambda: len(replies := call(chat)) == 2 and replies) == REPLIES
            assert call(chat, "Thanks")[-1] == "I can help with refunds. How much is it?"
            wait_for(lambda: not Delivery.objects.filter(status="waiting"))
        if mode == "executor":
            with service(dashboard, listener):  # it has forgotten all, and reads the feed
                assert wait_for(lambda: call(chat)) == REPLIES[1:]
    assert (folder / "refunds.txt").read_text() == "u-2 25\n"
