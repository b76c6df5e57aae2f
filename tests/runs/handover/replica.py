"""A replica that takes the waiting decision, for a test to kill."""

import json
import sys
from pathlib import Path

from tests.support.apps import Application as Store
from timetravel.client import Application

to, address, folder = json.loads(sys.stdin.read())
client, store = Application(**to), Store(address, Path(folder))
client.resume(client.decisions()[0], store.graph("approval"), store.config("t-1"))
