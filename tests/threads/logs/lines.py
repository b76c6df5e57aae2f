"""Reading and storing lines, and a graph whose nodes log."""

import io
import json
import logging

from tests.support import bank
from timetravel.audit.events import SHELL
from timetravel.threads.logs.actions import import_file
from timetravel.threads.logs.files import open_text
from timetravel.threads.logs.readers import read_file
from timetravel.threads.logs.times import Clock

AT = "2026-03-04T09:14:02Z"
log = logging.getLogger("shop")


def _file(data):
    return io.BytesIO(data.encode() if isinstance(data, str) else data)


def read(data, encoding="", **clock):
    with open_text(_file(data), encoding) as text:
        return list(read_file(text, Clock(**clock)))


def jsonl(*records):
    return "".join(json.dumps({"time": AT} | record, default=str) + "\n" for record in records)


def load(data, **options):
    return import_file(actor=SHELL, file=_file(data), filename="app.log", **options).stored


def saying(text):
    def node(state):
        log.warning(text)
        return {"log": [text]}

    return node


_inner = bank.line(check=saying("in check")).compile()
talkative = bank.line(quote=saying("in quote"), inner=_inner, pay=saying("in pay")).compile()
