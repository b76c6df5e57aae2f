"""State that the application can resume with, a reviewer can resume with and edit."""

import dataclasses
import enum
from contextlib import suppress
from typing import Any, Generic, TypedDict, TypeVar

import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command, interrupt
from pydantic import BaseModel, ConfigDict, Field, RootModel, ValidationError, create_model
from pydantic.alias_generators import to_camel

from tests.runner.harness import Thread, wire
from timetravel.formats.validation import schema_errors
from timetravel.runner.description import _level

T = TypeVar("T")


class Order:
    class Stage(enum.StrEnum):
        PACKED = "packed"
        SENT = "sent"

    @dataclasses.dataclass(frozen=True)
    class Item:
        sku: str


class Box(BaseModel, Generic[T]):
    held: T


class Tags(RootModel[list[str]]):
    pass


class Limits(RootModel[dict[str, int]]):
    pass


class Corner(enum.Enum):
    ORIGIN = (0, 0)


@dataclasses.dataclass
class Parcel:
    item: Order.Item
    stage: Order.Stage


def local():
    class Draft(BaseModel):
        text: str

    return Draft(text="hi")


def generated(title):
    return create_model(title, n=(int, ...))(n=1)


VALUES = {
    "nested enum": lambda: Order.Stage.PACKED,
    "nested dataclass": lambda: Parcel(Order.Item("A"), Order.Stage.PACKED),
    "local": local,
    "generic": lambda: Box[int](held=1),
    "create_model": lambda: generated("Tick" + "et"),
    "make_dataclass": lambda: dataclasses.make_dataclass("Row", ["n"])(1),
    "functional enum": lambda: enum.Enum("Size", "S M", module=__name__).S,
    "root model": lambda: Tags(["a"]),
    "enum of tuples": lambda: Corner.ORIGIN,
}


class Loose(TypedDict, total=False):
    found: Any
    note: str
    seen: str


def asking(make):
    def ask(state):
        return {"seen": f"{interrupt({'about': make()})} {state['found']!r}"}

    return wire(Loose, {"read": lambda state: {"found": make()}, "ask": ask}).compile()


@pytest.mark.slow
@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_a_class_that_the_application_cannot_find_either_blocks_nothing(store, make):
    plain, reviewed = (Thread(store, asking(make)).invoke({}) for _ in range(2))
    plain.invoke(Command(resume="yes"))
    asked = reviewed.job().at.digest
    reviewed.decide(action="save", edits={"note": "checked"})
    assert reviewed.job().at.digest == asked
    reviewed.decide(answer="yes")
    assert reviewed.values == {**plain.values, "note": "checked"}


def test_an_edit_leaves_the_stored_class_of_other_fields_alone(sqlite_store):
    thread = Thread(sqlite_store, asking(VALUES["nested enum"])).invoke({})
    thread.decide(action="save", edits={"note": "checked"})
    assert b"Stage" in thread.rows()[0][-1].body.data


def test_a_class_that_only_this_serializer_blocks_is_refused(sqlite_store):
    thread = Thread(sqlite_store, asking(lambda: Limits({"day": 1}))).invoke({})
    strict = asking(lambda: None)
    strict.checkpointer = SqliteSaver(None, serde=JsonPlusSerializer(allowed_msgpack_modules=None))
    thread.load(strict)
    assert "Limits, which does not load" in thread.refusal(answer="yes").error


def test_another_version_of_a_class_is_refused(sqlite_store, monkeypatch):
    thread = Thread(sqlite_store, asking(VALUES["nested dataclass"])).invoke({})
    monkeypatch.setitem(globals(), "Parcel", dataclasses.make_dataclass("Parcel", ["item"]))
    assert "Parcel, which does not load" in thread.refusal(answer="yes").error


class Line(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, serialize_by_alias=True)
    unit_price: int


class Basket(BaseModel):
    model_config = ConfigDict(populate_by_name=True)
    all_lines: list[Line] = Field(alias="allLines")


class Declared(BaseModel):
    line: Line | None = None
    basket: Basket | None = None
    limits: Limits | None = None
    tags: Tags | None = None
    stage: Order.Stage | None = None
    seen: str = ""


@pytest.mark.parametrize(
    ("name", "old", "edit", "new"),
    [
        ("line", Line(unitPrice=150), {"unitPrice": 250}, Line(unitPrice=250)),
        (
            "basket",
            Basket(all_lines=[Line(unitPrice=1)]),
            {"all_lines": [{"unitPrice": 2}, {"unitPrice": 3}]},
            Basket(all_lines=[Line(unitPrice=2), Line(unitPrice=3)]),
        ),
        ("limits", Limits({"day": 1}), {"day": 2, "week": 9}, Limits({"day": 2, "week": 9})),
        ("tags", Tags(["a"]), ["a", "b"], Tags(["a", "b"])),
        ("stage", Order.Stage.PACKED, "sent", Order.Stage.SENT),
    ],
)
def test_a_value_is_edited_in_the_form_that_is_shown(store, name, old, edit, new):
    def ask(state):
        return {"seen": f"{interrupt('Go on?')} {getattr(state, name)!r}"}

    graph = wire(Declared, {"ask": ask}).compile()
    thread = Thread(store, graph).invoke({name: old})
    assert schema_errors(_level(graph).fields[name].schema, edit) == []
    thread.decide(answer="yes", edits={name: edit})
    assert thread.values["seen"] == f"yes {new!r}"


class Tagged(BaseModel):
    tags: list[str] = []
    label: str = ""


def test_an_edit_repairs_a_state_that_pydantic_rejects(store):
    nodes = {
        "classify": lambda state: {"tags": ["urgent", None]},
        "route": lambda state: {"label": "+".join(state.tags)},
    }
    thread = Thread(store, wire(Tagged, nodes).compile())
    with suppress(ValidationError):
        thread.invoke({"tags": []})
    assert "the state is not valid (tags.1" in thread.refusal().error
    assert "tags" in thread.refusal(edits={"label": "other"}).error
    thread.decide(edits={"tags": ["urgent"]})
    assert thread.values["label"] == "urgent"
