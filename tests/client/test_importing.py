import subprocess
import sys

import pytest

from timetravel import cli

COUNT = """
import sys
from timetravel.client import LogHandler

print(*sorted(name for name in sys.modules if name.startswith(("timetravel", "lang", "msgpack"))))
print(*{"django", "pydantic"} & sys.modules.keys())
"""


def test_the_log_handler_loads_six_modules_and_nothing_of_graphs():
    loaded = subprocess.check_output([sys.executable, "-c", COUNT], text=True).split()
    own = ("client", "client.http", "client.logs", "client.sender", "errors")
    assert loaded == ["timetravel", *(f"timetravel.{name}" for name in own)]


def test_the_script_refuses_to_run_beside_the_client_of_another_release(monkeypatch, capsys):
    installed = {"timetravel-dashboard": "0.2.0", "timetravel-client": "0.2.0"}
    monkeypatch.setattr(cli, "version", installed.get)
    monkeypatch.setattr(sys, "argv", ["timetravel", "--help"])
    cli.main()
    assert "Usage" in capsys.readouterr().out
    installed["timetravel-client"] = "0.1.0"
    with pytest.raises(SystemExit, match="Uninstall both, then install timetravel-dashboard"):
        cli.main()
