"""Damaged rows of a real store. Damage is seeded, so a failure repeats."""

import faulthandler
import json
import random
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace

import msgpack
import pytest

from tests.formats.stored import as_json, envelope, ext, mutate, packed
from timetravel.demo.seed import seed
from timetravel.formats.decoder import decode
from timetravel.formats.diffs import diff_fields
from timetravel.formats.outline import changed_fields, read_outline
from timetravel.formats.rows import CheckpointRow, Encoded
from timetravel.formats.tasks import read_interrupts
from timetravel.formats.values import Unreadable, one_line, plain, same, types_in

CLASSES = [
    "datetime.date",
    "datetime.time",
    "datetime.timedelta",
    "datetime.timezone",
    "uuid.UUID",
    "pathlib.PosixPath",
    "builtins.set",
    "builtins.bytes",
    "pydantic.SecretStr",
    "langchain_core.messages.AIMessage",
    "langgraph.types.Interrupt",
    "tabnanny.NannyNag",
]
KEYS = ["id", "ns", "value", "content", "role", "type", "hour", "tzinfo", "lc", "v", "ts", ""]
ATOMS = [None, True, 0, 1, -1, 2**63, 1e308, float("nan"), float("inf"), "", "ai", "<f8", "\0", "²"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzzing") / "store.sqlite"
    seed(path)
    with closing(sqlite3.connect(path)) as connection:
        yield connection


@pytest.fixture(scope="module")
def checkpoints(store):
    rows = store.execute(
        "SELECT thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id,"
        " type, checkpoint, metadata FROM checkpoints ORDER BY rowid"
    )
    return [
        CheckpointRow(*keys, Encoded(codec, body), Encoded("json", metadata))
        for *keys, codec, body, metadata in rows
    ]


@pytest.fixture
def chance():
    return random.Random(7)


@pytest.fixture(autouse=True)
def no_hang_or_import(checkpoints):
    before = set(sys.modules)
    faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()
    assert set(sys.modules) == before


def oddity(chance, codec, depth=3):
    """A well-formed value that no application would store."""
    kind = chance.randrange(6) if depth else 0
    if kind <= 1:
        return chance.choice(ATOMS + ([b"\1" * 8] if codec == "msgpack" else ["\ud83d"]))
    items = [oddity(chance, codec, depth - 1) for _ in range(chance.randrange(4))]
    if kind == 2:
        return items
    fields = {chance.choice(KEYS + ATOMS[:3]): item for item in items}
    if kind == 3:
        return fields
    path = chance.choice(CLASSES)
    if codec == "json":
        return envelope(path, **chance.choice([{"args": items}, {"kwargs": fields}]))
    argument = chance.choice([items, fields, *items])
    if chance.random() < 0.2:
        return ext(6, chance.choice(["<f8", *items]), argument, "C", b"\1" * 8)
    return ext(chance.randrange(9), *path.rsplit(".", 1), argument)


def graft(value, chance, codec):
    """Replace one part of a value, however deep inside objects it lies, with an oddity."""
    if isinstance(value, msgpack.ExtType) and chance.random() < 0.9:
        inner = graft(msgpack.unpackb(value.data), chance, codec)
        return msgpack.ExtType(value.code, msgpack.packb(inner))
    if type(value) in (list, dict) and value and chance.random() < 0.8:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = graft(value[key], chance, codec)
        return value
    return oddity(chance, codec)


def damage(stored, chance):
    if chance.random() < 0.5:
        return Encoded(stored.codec, mutate(stored.data, chance))
    if stored.codec == "json":
        return as_json(graft(json.loads(stored.data), chance, "json"))
    return packed(graft(msgpack.unpackb(stored.data), chance, "msgpack"))


def assert_showable(stored, other):
    value = decode(stored)
    shown = plain(value)
    assert json.loads(json.dumps(shown, allow_nan=False, ensure_ascii=False).encode()) == shown
    assert all(pointer[:1] in ("", "/") and kind for pointer, kind in types_in(value))
    assert len(one_line(value)) <= 160
    assert same(value, decode(stored))
    changes = diff_fields({"x": other}, {"x": value})
    assert bool(changes) != same(other, value)
    json.dumps([change.as_json() for change in changes], allow_nan=False)
    return value


@pytest.mark.slow
def test_damaged_checkpoints_can_always_be_shown_and_compared(checkpoints, chance):
    unreadable = 0
    for row in chance.choices(checkpoints, k=600):
        value = assert_showable(damage(row.body, chance), decode(row.body))
        unreadable += isinstance(value, Unreadable)
    assert 100 < unreadable < 500


@pytest.mark.parametrize(("codec", "encode"), [("msgpack", packed), ("json", as_json)])
def test_objects_with_senseless_arguments_can_always_be_shown_and_compared(chance, codec, encode):
    previous = None
    for _ in range(1500):
        stored = encode(oddity(chance, codec))
        previous = assert_showable(stored, previous)
        assert_showable(Encoded(codec, mutate(stored.data, chance)), previous)


@pytest.mark.parametrize("codec", ["msgpack", "json", "jsonb", "", "bytes", "null", "msgpack+aes"])
def test_random_bytes_can_always_be_shown(chance, codec):
    for _ in range(500):
        assert_showable(Encoded(codec, chance.randbytes(chance.randrange(12))), None)


def test_damaged_interrupts_are_always_read(store, chance):
    rows = store.execute("SELECT type, value FROM writes WHERE channel = '__interrupt__'")
    legacy = as_json([{"value": "Go on?", "resumable": True, "ns": ["ask:1", "inner:2"]}])
    for stored in chance.choices([*map(Encoded._make, rows), legacy, legacy], k=1500):
        for interrupt in read_interrupts(damage(stored, chance)):
            assert len(interrupt.digest) == 64
            assert interrupt.id is None or isinstance(interrupt.id, str)


@pytest.mark.parametrize("layout", ["msgpack", "json"])
def test_damaged_checkpoints_always_have_an_outline(checkpoints, chance, layout):
    for row in chance.choices(checkpoints, k=700):
        if layout == "json":
            row = replace(row, body=as_json(plain(decode(row.body)) | {"v": chance.randint(1, 4)}))
        part = chance.choice(["body", "body", "metadata"])
        outline = read_outline(replace(row, **{part: damage(getattr(row, part), chance)}))
        assert outline.key == row.key
        assert outline.time.tzinfo is not None
        assert outline.step is None or abs(outline.step) < 2**31
        assert outline.enclosing is None or isinstance(outline.enclosing.checkpoint_id, str)
        assert set(changed_fields(None, outline)) >= set(outline.fields)
