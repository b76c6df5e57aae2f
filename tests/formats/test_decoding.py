import datetime as dt
import enum
import pickle
import sys
import uuid
from collections import deque
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import msgpack
import numpy as np
import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from pydantic import BaseModel, SecretBytes, SecretStr

from tests.formats.stored import as_json, dump, envelope, ext, packed, reread
from timetravel.formats.decoder import decode
from timetravel.formats.diffs import diff_fields
from timetravel.formats.rows import Encoded
from timetravel.formats.values import MASK, Unreadable, one_line, plain, same, types_in

KEY = "0123456789abcdef"
SHANGHAI = dt.timezone(dt.timedelta(hours=8))


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Point:
    x: int
    y: float


class Login(BaseModel):
    since: dt.date
    password: SecretStr


@pytest.mark.parametrize(
    ("value", "shown", "kind"),
    [
        (dt.date(2024, 2, 29), "2024-02-29", "datetime.date"),
        (
            dt.datetime(2024, 2, 9, tzinfo=SHANGHAI),
            "2024-02-09T00:00:00+08:00",
            "datetime.datetime",
        ),
        (dt.time(9, 5), "09:05:00", "datetime.time"),
        (dt.time(9, 5, tzinfo=dt.UTC), "09:05:00 UTC", "datetime.time"),
        (dt.time(9, 5, tzinfo=SHANGHAI), "09:05:00 UTC+08:00", "datetime.time"),
        (dt.timezone(dt.timedelta(hours=-3.5)), "UTC-03:30", "datetime.timezone"),
        (dt.timedelta(days=3, seconds=61), "3 days, 0:01:01", "datetime.timedelta"),
        (dt.timedelta(minutes=-5), "-0:05:00", "datetime.timedelta"),
        (Decimal("19.990"), "19.990", "decimal.Decimal"),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001", "uuid.UUID"),
        ({10, 9, 1.5}, [1.5, 9, 10], "builtins.set"),
        (frozenset("cab"), ["a", "b", "c"], "builtins.frozenset"),
        (set(), [], "builtins.set"),
        (deque([2, 1]), [2, 1], "collections.deque"),
        (b"\x00\xff", "AP8=", "bytes"),
        (bytearray(b"\x00\xff"), "AP8=", "bytes"),
        (Colour.RED, "red", f"{__name__}.Colour"),
        (Path("/srv/a b.txt"), "/srv/a b.txt", f"{Path.__module__}.PosixPath"),
        (Path("/"), "/", f"{Path.__module__}.PosixPath"),
        (Path(), ".", f"{Path.__module__}.PosixPath"),
        (Point(1, 2.5), {"x": 1, "y": 2.5}, f"{__name__}.Point"),
        (SecretStr("hunter2"), MASK, "pydantic.types.SecretStr"),
        (SecretBytes(b"hunter2"), MASK, "pydantic.types.SecretBytes"),
        (float("nan"), "NaN", "float"),
        (float("-inf"), "-Infinity", "float"),
        (2**64 - 1, 2**64 - 1, "int"),
        ({1: "a", None: "b"}, {"1": "a", "null": "b"}, "dict[NoneType | int]"),
        (_DeltaSnapshot([1]), [1], "DeltaSnapshot"),
        (np.array(2.5), 2.5, "numpy.ndarray[<f8, scalar]"),
        (np.zeros(0), [], "numpy.ndarray[<f8, 0]"),
        (np.array([1j], "<c8"), "AAAAAAAAgD8=", "numpy.ndarray[<c8, 1]"),
    ],
)
def test_a_value_is_shown_readably_with_its_type(value, shown, kind):
    alone, nested = reread(value), reread({"a/b": [value]})
    assert plain(alone) == shown
    assert list(types_in(alone)) == [("", kind)]
    assert plain(nested) == {"a/b": [shown]}
    assert list(types_in(nested)) == [("/a~1b/0", kind)]


@pytest.mark.parametrize("value", [None, True, 2**53 - 1, 0.1, "a\x00b", "漢字🙂", {"a": [{}]}])
def test_json_data_is_shown_as_it_is_and_needs_no_type(value):
    assert same(plain(reread(value)), value)
    assert list(types_in(reread(value))) == []


@pytest.mark.parametrize("dtype", ["?", "i1", "<u2", ">i4", "<i8", "<f2", ">f4", "<f8"])
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, lambda a: a[:, ::2]])
def test_an_array_is_shown_as_its_numbers_in_any_layout(dtype, layout):
    array = layout(np.arange(24).reshape(2, 3, 4).astype(dtype))
    assert same(plain(reread(array)), array.tolist())


def test_a_model_shows_its_fields_and_never_its_secret():
    old, new = (
        reread(Login(since=dt.date(2024, 1, 2), password=f"hunter{n} is the password"))
        for n in (2, 3)
    )
    assert plain(old) == {"since": "2024-01-02", "password": MASK}
    assert dict(types_in(old)) == {
        "": f"{__name__}.Login",
        "/since": "datetime.date",
        "/password": "pydantic.types.SecretStr",
    }
    [change] = diff_fields({"login": old}, {"login": new})
    assert [part.name for part in change.parts] == ["password"]
    assert "hunter" not in one_line(old) + str(change.as_json())


def test_keys_that_look_alike_stay_apart():
    mapping = {1: "a", "1": "b", (1, "x y"): "c", (1, "x  y"): "d"}
    shown = {"1 (int)": "a", "1": "b", '[1, "x y"]': "c", '[1, "x  y"]': "d"}
    assert plain(reread(mapping)) == shown


def test_many_keys_that_look_alike_get_short_names():
    shown = plain({float("nan"): n for n in range(300)})
    assert list(shown.values()) == list(range(300))
    assert max(map(len, shown)) < 20


def test_a_set_reads_the_same_in_whatever_order_it_was_stored():
    members = ["x" * 200 + "a", "x" * 200 + "b", "1", 1, "a b", "a  b", [1, 2], [1, "2"], None]
    one, other = (decode(packed(ext(0, "builtins", "set", m))) for m in (members, members[::-1]))
    assert same(one, other)


def test_a_path_written_by_python_3_13_is_joined_too():
    assert plain(decode(packed(ext(1, "pathlib._local", "PosixPath", ["/", "srv"])))) == "/srv"


def test_arguments_that_a_class_would_refuse_are_shown_as_stored():
    assert plain(decode(packed(ext(1, "datetime", "date", [2024, 13, 1])))) == [2024, 13, 1]


def test_a_shortened_line_always_says_so():
    assert one_line("a\n  b") == "a b"
    assert one_line("word " * 10, width=10) == "word word…"
    assert one_line("a" + " " * 1000 + "b", width=10) == "a b"


UTC_ENVELOPE = envelope("datetime.timezone", args=[envelope("datetime.timedelta", args=[0, 0, 0])])


@pytest.mark.parametrize(
    ("path", "fields", "shown"),
    [
        ("datetime.datetime", {"method": "fromisoformat", "args": ["2024-02-29"]}, "2024-02-29"),
        ("datetime.date", {"args": [2024, 2, 29]}, "2024-02-29"),
        ("datetime.time", {"args": [9, 5, 0, 0, None], "kwargs": {"fold": 0}}, "09:05:00"),
        ("datetime.time", {"args": [9, 5, 0, 0, UTC_ENVELOPE]}, "09:05:00 UTC"),
        ("decimal.Decimal", {"args": ["19.990"]}, "19.990"),
        ("builtins.set", {"args": [[2, 1]]}, [1, 2]),
        ("builtins.set", {"args": [[]]}, []),
        ("pathlib.PosixPath", {"args": ["/", "srv"]}, "/srv"),
        ("pathlib.PosixPath", {"args": ["srv"]}, "srv"),
        ("app.Order", {"method": [None, "model_construct"], "kwargs": {"n": 2}}, {"n": 2}),
        ("app.Both", {"args": [1], "kwargs": {"n": 2}}, {"args": [1], "kwargs": {"n": 2}}),
        ("pydantic.SecretStr", {"args": ["hunter2"]}, MASK),
        ("Set", {"args": [[1]]}, [1]),
    ],
)
def test_a_legacy_json_envelope_is_shown_readably_with_its_type(path, fields, shown):
    value = decode(as_json(envelope(path, **fields)))
    assert plain(value) == shown
    assert list(types_in(value)) == [("", path)]


def test_legacy_bytes_read_as_bytes():
    assert decode(as_json(envelope("builtins.bytes", method="fromhex", args=["00ff"]))) == b"\0\xff"


def test_a_message_has_its_role_in_both_formats():
    legacy = envelope("langchain.schema.messages.AIMessage", lc=1, kwargs={"content": "hi"})
    for stored in (as_json(legacy), dump(AIMessage("hi"))):
        assert plain(decode(stored)).items() >= {"type": "ai", "content": "hi"}.items()


def test_json_that_only_resembles_an_envelope_is_left_alone():
    data = [{"lc": 2}, {"lc": 1, "type": "constructor", "id": []}, 10**30]
    assert decode(as_json([*data, {"lc": 2, "type": "undefined"}])) == [*data, None]


def test_half_of_a_surrogate_pair_is_replaced_so_that_the_text_can_be_saved():
    stored = as_json({"\udc00": ["cut \ud83d", "whole 🙂", "\\ud83d"]})
    assert decode(stored) == {"\ufffd": ["cut \ufffd", "whole 🙂", "\\ud83d"]}
    assert decode(Encoded("json", b'"\xed\xa0\xbd"')) == "\ufffd" * 3


@pytest.fixture
def sealed():
    serde = EncryptedSerializer.from_pycryptodome_aes(key=KEY.encode())
    return Encoded(*serde.dumps_typed({"amount": Decimal("1.50")}))


def test_an_encrypted_value_opens_with_its_key(sealed, monkeypatch):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", KEY)
    assert plain(decode(sealed)) == {"amount": "1.50"}


@pytest.mark.parametrize("key", [KEY[::-1], "too short"])
def test_an_encrypted_value_stays_sealed_under_another_key(sealed, monkeypatch, key):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", key)
    assert decode(sealed) == Unreadable("encrypted, and LANGGRAPH_AES_KEY is not its key", True)


def test_an_encrypted_value_says_which_variable_would_open_it(sealed):
    assert decode(sealed) == Unreadable("encrypted; set LANGGRAPH_AES_KEY to read it", True)


def test_an_encrypted_value_that_is_cut_short_does_not_blame_the_key(sealed, monkeypatch):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", KEY)
    value = decode(Encoded(sealed.codec, sealed.data[:20]))
    assert value.reason.startswith("corrupt")
    assert not value.sealed


@pytest.mark.parametrize(
    ("codec", "reason"),
    [
        ("pickle", "pickled"),
        ("", "pickled"),
        ("msgpack", "corrupt"),
        ("json", "corrupt"),
        ("dill", "unknown encoding 'dill'"),
        ("pickle+rot13", "encrypted with 'rot13'"),
    ],
)
def test_a_pickle_is_unreadable_and_never_run_under_any_codec(tmp_path, codec, reason):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    assert reason in decode(Encoded(codec, pickle.dumps(Touch()))).reason
    assert not (tmp_path / "ran").exists()


def test_a_module_that_a_value_names_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "named_in_a_value.py").write_text("def Thing(*arguments): ...")
    monkeypatch.syspath_prepend(tmp_path)
    stored = [packed(ext(code, "named_in_a_value", "Thing", [1], "call")) for code in range(6)]
    stored.append(as_json(envelope("named_in_a_value.Thing", args=[1])))
    assert {decode(value).label for value in stored} == {"named_in_a_value.Thing"}
    assert "named_in_a_value" not in sys.modules


@pytest.mark.parametrize("code", [8, 99])
def test_an_object_of_an_unread_kind_leaves_its_neighbours_readable(code):
    before, odd = decode(packed([1, msgpack.ExtType(code, b"?")]))
    assert before == 1
    assert list(types_in(odd)) == [("", "unreadable")]
