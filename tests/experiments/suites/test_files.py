import datetime as dt
import json
import operator
import re
import uuid
from collections import deque
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Annotated, NewType, NotRequired, TypedDict
from xml.etree import ElementTree

import pytest
from langgraph.checkpoint.serde._msgpack import SAFE_MSGPACK_METHODS, SAFE_MSGPACK_TYPES
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.types import Send
from pydantic import BaseModel, SecretStr

from tests.experiments.suites import shop
from tests.experiments.support import ENGINEER
from tests.support.apps import REPOSITORY
from tests.support.dashboards import Dashboard
from timetravel.audit.events import SHELL, Event
from timetravel.conf import MaskingConfig
from timetravel.errors import Forbidden, Invalid
from timetravel.experiments.suites import files
from timetravel.experiments.suites.files import export_suite
from timetravel.formats.masks import Masks
from timetravel.formats.portable import from_tree, masked_tree, to_tree
from timetravel.formats.rows import Encoded
from timetravel.formats.values import MASK
from timetravel.models import AuditEntry
from timetravel.runner.classes import SAFE, require_allowed

SERDE = JsonPlusSerializer()
# Written by the first release that had suites. It must run for as long as version 1 is read.
FIRST = REPOSITORY / "tests/experiments/suites/version_1.json"


def test_every_kind_of_value_survives_as_json():
    value = {
        "when": [dt.datetime(2026, 1, 2, tzinfo=dt.UTC), dt.date(2026, 1, 2), dt.timedelta(3)],
        "typed": [Decimal("1.50"), uuid.uuid4(), {1, 2}, deque([1]), re.compile("a"), b"\xff"],
        "keys": {1: "a", "$class": "os:system", (1, 2): float("inf")},
        "order": shop.order(),
        "send": Send("pay", {"amount": 2**63}),
    }
    stored = Encoded(*SERDE.dumps_typed(value))
    text = json.dumps(to_tree(stored), allow_nan=False)
    assert SERDE.loads_typed(from_tree(json.loads(text))) == SERDE.loads_typed(stored)
    assert '{"$class": "decimal:Decimal", "as": "value", "value": "1.50"}' in text


def test_secrets_are_masked_inside_objects_and_sends():
    value = [SecretStr("planted"), Send("pay", {"password": "planted"}), {7: {"token": b"planted"}}]
    tree = masked_tree(to_tree(Encoded(*SERDE.dumps_typed(value))), Masks())
    assert b"planted" not in from_tree(tree).data
    assert SERDE.loads_typed(from_tree(tree))[1:] == [
        Send("pay", {"password": MASK}),
        {7: {"token": MASK}},
    ]


def test_a_pickled_value_is_refused():
    with pytest.raises(Invalid, match="pickled"):
        to_tree(Encoded("pickle", b"\x80\x04N."))


def test_an_export_has_no_secret_and_still_runs(suites, configure):
    configure(masking=MaskingConfig(fields=["customer.iban"]))
    suites.shop()
    suite = suites.save("__start__", reuse_recorded=True).suite
    suites.save("pay")
    data = export_suite(actor=ENGINEER, suite=suite)
    assert b"planted" not in data and b"XX-0042" not in data and b"A. Customer" in data
    assert data == export_suite(actor=ENGINEER, suite=suite)
    assert [suites.runner.run(case, []).status for case in json.loads(data)["cases"]] == [
        "passed"
    ] * 2
    with pytest.raises(Forbidden):
        export_suite(actor=ENGINEER, suite=suite, unmasked=True)
    with pytest.raises(Invalid, match="Say why"):
        export_suite(actor=SHELL, suite=suite, unmasked=True)
    assert b"planted-key" in export_suite(actor=SHELL, suite=suite, unmasked=True, reason="CI")
    assert AuditEntry.objects.filter(event=Event.EXPORTED).count() == 3
    suites.save(
        "pay", expectations=[{"kind": "equals", "field": "api_key", "value": "planted-key"}]
    )
    with pytest.raises(Invalid, match="expects a value that is masked"):
        export_suite(actor=ENGINEER, suite=suite)


def test_a_file_imports_no_class_beyond_the_strict_list(runner):
    case = files.read_suite(FIRST)["cases"][0]
    named = {"$class": "fractions:Fraction", "as": "args", "value": [1, 3]}
    case["stored"]["checkpoints"][0]["checkpoint"]["channel_values"]["receipt"] = named
    assert "names the class fractions:Fraction, which is neither" in runner.run(case, []).problem
    assert "names the class" not in runner.run(case, ["fractions:Fraction"]).problem


def test_the_safe_types_are_those_of_langgraphs_strict_mode():
    names = {":".join(parts) for parts in SAFE_MSGPACK_TYPES}
    assert names | {"{}:{}.{}".format(*parts) for parts in SAFE_MSGPACK_METHODS} == SAFE


class Grade(Enum):
    A = "a"


Mark = NewType("Mark", Grade)


@dataclass
class Part:
    grade: Mark


class Kit(BaseModel):
    parts: dict[str, list[Part]]
    inner: "Kit | None" = None


class Stock(TypedDict):
    kits: NotRequired[Annotated[list[Kit], operator.add]]
    share: Fraction


def test_a_file_may_name_the_records_and_enums_of_a_schema_but_no_method_of_theirs():
    builder = StateGraph(Stock).add_node("count", lambda state: None)
    graph = builder.add_edge(START, "count").compile()

    def check(name, **more):
        require_allowed(graph, {"stored": [{"$class": name, "as": "value", **more}]}, [])

    for kind in (Grade, Part, Kit):
        check(f"{__name__}:{kind.__name__}")
    with pytest.raises(Invalid, match="fractions:Fraction, which is neither"):
        check("fractions:Fraction")
    with pytest.raises(Invalid, match=r"Kit\.parse_file, which is neither"):
        check(f"{__name__}:Kit", method="parse_file", **{"as": "method"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_reads_the_same(tmp_path, encoding):
    path = tmp_path / "suite.json"
    path.write_bytes(FIRST.read_text().replace("\n", "\r\n").encode(encoding))
    assert files.read_suite(path) == files.read_suite(FIRST)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "is of version 3, and this timetravel reads 1 to 2"),
        ('"timetravel-suite"', '"other"', "is not a suite"),
        ('"expectations"', '"expect"', r"malformed at \$.cases\[\d\]"),
        ('"kind": "raises"', '"kind": "raise"', "case 2: Each of the faults needs a kind"),
        ('"masked": true', '"masked": true, "masked": true', "the same key twice"),
        ('"masked": true', '"masked": ' + "[" * 100_000, "nested more than 200 levels"),
        ('"masked": true,', '"masked": true', "not valid JSON.*line 6"),
        ('"step_limit": 100', '"step_limit": 100.0', "must be a whole number"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, old, new, message):
    path = tmp_path / "suite.json"
    path.write_text(FIRST.read_text().replace(old, new))
    with pytest.raises(Invalid, match=message):
        files.read_suite(path)


def test_a_file_that_is_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 100)
    with pytest.raises(Invalid, match="larger than the limit"):
        files.read_suite(FIRST)


@pytest.mark.slow
def test_ci_runs_a_file_with_no_archive_and_catches_a_changed_node(tmp_path):
    ci = Dashboard(None, tmp_path)
    ci.env.pop("TIMETRAVEL_DATABASE_URL", None)
    ci.env["PYTHONPATH"] = str(REPOSITORY)
    assert (
        ci.run("suite", "run", FIRST, "--graph", "tests.experiments.suites.shop:graph").returncode
        == 2
    )
    (tmp_path / "timetravel.toml").write_text('[experiments]\nsafe_nodes = ["*"]')
    same = ci.run("suite", "run", FIRST, "--graph", "tests.experiments.suites.shop:graph")
    assert same.returncode == 0, same.stdout + same.stderr
    changed = ci.run(
        "suite", "run", FIRST, "--graph", "tests.experiments.suites.shop:dearer", "--junit", "r.xml"
    )
    assert changed.returncode == 1
    assert 'total: "75.0" -> "76.0"' in changed.stdout
    assert "checkout: 1 passed, 1 drifted. Ran " in changed.stdout
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["2", "1", "0"]
    assert suite.find("testcase/failure").get("message").startswith("Drift in total")
    mistake = ci.run(
        "suite", "run", "absent.json", "--graph", "tests.experiments.suites.shop:graph"
    )
    assert (mistake.returncode, mistake.stderr.count("\n")) == (2, 1)
    assert {path.name for path in tmp_path.iterdir()} == {"r.xml", "timetravel.toml"}
