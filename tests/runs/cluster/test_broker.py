import base64
import json
import subprocess
import sys
from contextlib import closing

import pytest
from django.core.management import CommandError, call_command

from bench.faults.proxy import Proxy
from bench.faults.servers import Redis
from tests.support.servers import program, server_folder
from timetravel import celery


@pytest.mark.parametrize(
    ("url", "command", "cause"),
    [
        ("", ["worker"], "A worker needs TIMETRAVEL_BROKER_URL"),
        ("", ["worker", "--queues=rums"], "--queues takes some of runs,ingest,chores"),
        ("redis://:hunter2@127.0.0.1:1/0", ["serve"], "share the archive through Postgres"),
        ("redis://:hunter2@127.0.0.1:port/0", ["worker"], "must be like redis://"),
        ("redis://:hunter2@127.0.0.1:1/zero", ["worker"], "must be like redis://"),
        ("memory://", ["serve"], "must be like redis://"),
    ],
)
def test_a_setup_that_cannot_work_is_refused(url, command, cause, monkeypatch):
    monkeypatch.setenv("TIMETRAVEL_BROKER_URL", url)
    with pytest.raises(CommandError, match=cause) as refusal:
        call_command(*command)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.slow
def test_one_process_imports_no_celery():
    code = (
        "import django, sys; django.setup();"
        "import timetravel.urls, timetravel.management.commands.serve;"
        "sys.exit('celery' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_messages_are_empty_expire_and_do_not_pile_up(monkeypatch):
    program("redis-server")
    with (
        server_folder() as folder,
        closing(Redis(folder)) as redis,
        closing(Proxy(redis.socket)) as proxy,
    ):
        monkeypatch.setattr(celery, "broker_url", lambda: f"redis://127.0.0.1:{proxy.port}/0")
        monkeypatch.setattr(celery, "MOST_WAITING", 3)
        monkeypatch.setenv("CELERY_BROKER_WRITE_URL", "memory://")
        sender = celery.Publisher(celery.make_app())
        for _ in range(5):
            sender.send(celery.WAKE, "runs", expires=5)
        waiting = list(map(json.loads, redis.client.lrange("timetravel:timetravel.runs", 0, -1)))
    assert len(waiting) == 3
    assert waiting[0]["content-type"] == "application/json"
    assert waiting[0]["headers"]["expires"]
    assert json.loads(base64.b64decode(waiting[0]["body"]))[:2] == [[], {}]
