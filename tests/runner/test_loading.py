import asyncio
import json
import os
import sys
from decimal import Decimal
from typing import Literal

import pytest
from typing_extensions import TypedDict

from tests.corpus import graphs as corpus
from tests.runner.harness import wire
from timetravel.errors import Invalid
from timetravel.runner.description import describe
from timetravel.runner.loader import LoadedGraph, load
from timetravel.runner.protocol.jobs import FieldInfo, GraphSpec
from timetravel.runner.protocol.specs import spec_from_target
from timetravel.runs.graphs.registry import read_langgraph_json

FORMS = """
from contextlib import asynccontextmanager, contextmanager
from langgraph.func import entrypoint
from langgraph.graph import StateGraph

class State(dict): ...

builder = StateGraph(dict).add_node("pay", lambda state: state).set_entry_point("pay")
compiled = builder.compile()

@entrypoint()
def pay(value): ...

def bare(): return builder
def optional(checkpointer=None): return compiled
def with_config(settings): return settings["configurable"] is not None and compiled
def with_runtime(rt: "ServerRuntime"): return rt.access_context and compiled
async def with_both(runtime, config): return runtime.access_context and config.keys() and compiled
def needy(checkpointer): return compiled
def empty(): return None

@contextmanager
def managed(): yield compiled

@asynccontextmanager
async def async_managed(config): yield builder

manager, async_manager, number = managed(), async_managed({}), 3
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files into a project, whose modules and settings are forgotten afterwards."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def write(name, text="", encoding="utf-8"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    yield write
    for name in list(sys.modules):
        if name.partition(".")[0] in ("forms", "flow", "rates", "shop"):
            del sys.modules[name]


def nodes(loaded):
    return asyncio.run(describe(loaded)).levels[""].nodes


def described(graph):
    return asyncio.run(describe(LoadedGraph(GraphSpec("g", "g:g", "."), graph)))


@pytest.mark.parametrize(
    "form",
    [
        *("compiled", "builder", "pay", "bare", "optional", "with_config", "with_runtime"),
        *("with_both", "managed", "async_managed", "manager", "async_manager"),
    ],
)
def test_each_form_of_graph_opens_more_than_once(project, form):
    root = project("forms.py", FORMS).parent
    loaded = load(spec_from_target(f"forms.py:{form}", root))

    async def twice():
        return [(await describe(loaded)).levels[""].nodes for _ in range(2)]

    assert asyncio.run(twice()) == [["pay"], ["pay"]]


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("forms.py:number", "not a LangGraph graph"),
        ("forms.py:empty", "not a LangGraph graph"),
        ("forms.py:needy", "needs the argument 'checkpointer'"),
        ("forms:absent", "defines no 'absent'"),
        ("absent.py:graph", "There is no file"),
        ("json.py:graph", "which is already"),
        ("forms.py", "not of the form"),
    ],
)
def test_a_target_that_gives_no_graph_says_why(project, target, reason):
    root = project("forms.py", FORMS).parent
    project("json.py")
    with pytest.raises(Invalid, match=reason):
        nodes(load(spec_from_target(target, root)))


@pytest.mark.parametrize(
    ("file", "packages", "module"),
    [
        ("src/shop/flow.py", ["src/shop"], "shop.flow"),
        ("src/shop/flow.py", [], "shop.flow"),
        ("shop/agents/flow.py", [], "shop.agents.flow"),
        ("back-end/shop/flow.py", ["back-end/shop"], "shop.flow"),
        ("back-end/flow.py", [], "flow"),
    ],
)
def test_a_file_is_imported_under_its_applications_name(project, tmp_path, file, packages, module):
    project(file, FORMS)
    for package in packages:
        project(f"{package}/__init__.py")
    assert nodes(load(spec_from_target(f"./{file}:compiled", tmp_path))) == ["pay"]
    assert sys.modules[module].State.__module__ == module


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_project_is_read_as_windows_saves_it(project, encoding):
    project("libs/rates.py", "import os\nCITY = os.environ['SHOP_CITY']")
    project("flow.py", f"import rates\n{FORMS}")
    project(".env", "SHOP_CITY=Tromsø\r\nOTHER='a b'\r\n", encoding)
    graphs = {"js": "./agent.ts:graph", "py": {"path": ".\\flow.py:compiled"}}
    config = {"graphs": graphs, "dependencies": ["./libs", "langchain"], "env": ".env"}
    js, py = read_langgraph_json(project("langgraph.json", json.dumps(config), encoding))
    assert (py.name, py.env) == ("py", {"SHOP_CITY": "Tromsø", "OTHER": "a b"})
    assert (nodes(load(py)), sys.modules["rates"].CITY) == (["pay"], "Tromsø")
    with pytest.raises(Invalid, match="is JavaScript"):
        load(js)


@pytest.mark.parametrize(("env", "read"), [("absent.env", {}), ({"N": 1}, {"N": "1"})])
def test_env_may_be_a_missing_file_or_values(project, env, read):
    file = project("langgraph.json", json.dumps({"graphs": {"g": "a:b"}, "env": env}))
    assert read_langgraph_json(file)[0].env == read


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{", "not valid JSON"),
        ("[]", "names no graphs"),
        ('{"graphs": {"g": 1}}', "graph 'g' must be"),
        ('{"graphs": {"g": "flow.py"}}', "not of the form"),
        ('{"graphs": {"g": "a:b"}, "env": 1}', '"env" must be'),
        ('{"graphs": {"g": "a:b"}, "dependencies": "."}', '"dependencies" must be'),
    ],
)
def test_a_bad_langgraph_json_says_what_is_wrong(project, text, reason):
    with pytest.raises(Invalid, match=reason):
        read_langgraph_json(project("langgraph.json", text))


@pytest.mark.parametrize(
    ("text", "name", "target"),
    [
        ("shop.flow:graph", "graph", "shop.flow:graph"),
        ("refunds=shop.flow:graph", "refunds", "shop.flow:graph"),
        ("C:\\a=b\\flow.py:graph", "graph", "C:\\a=b\\flow.py:graph"),
    ],
)
def test_a_target_is_named_after_its_attribute_by_default(tmp_path, text, name, target):
    assert spec_from_target(text, tmp_path) == GraphSpec(name, target, str(tmp_path))


def test_a_hook_is_loaded_with_its_graph(project):
    root = str(project("forms.py", FORMS).parent)
    loaded = load(GraphSpec("g", "forms:compiled", root, context_hook="forms.py:empty"))
    assert loaded.hook is sys.modules["forms"].empty
    assert asyncio.run(describe(loaded)).has_hook


class Refund(TypedDict):
    price: Decimal | None
    speed: Literal["slow", "fast"]
    client: asyncio.Lock


class Needs(TypedDict):
    bank: str


def test_fields_breakpoints_and_context_are_described():
    builder = wire(Refund, {"pay": lambda state: None}, context_schema=Needs)
    info = described(builder.compile(interrupt_before="*", interrupt_after=["pay"]))
    level = info.levels[""]
    assert (level.before, level.after, info.required_context) == (["*"], ["pay"], ["bank"])
    assert list(level.fields) == ["price", "speed", "client"]
    assert level.fields["price"].type == "Decimal | None"
    assert level.fields["speed"].schema == {"enum": ["slow", "fast"], "type": "string"}
    assert level.fields["client"] == FieldInfo({}, "Lock")


def test_subgraphs_edges_and_message_lists_are_described():
    assert list(described(corpus.nested_subgraph).levels) == ["", "middle", "middle|inner"]
    chat = described(corpus.chat).levels[""]
    assert {("assistant", "tools", True), ("tools", "assistant", False)} < set(chat.edges)
    assert chat.fields == {"messages": FieldInfo({}, "list[message]", "add_messages", True)}
    assert described(corpus.delta_chat).levels[""].fields["messages"].messages


def test_an_agent_is_described_with_its_name():
    assert (
        described(corpus.create_agent(corpus.ScriptedModel(), name="clerk")).agent_name == "clerk"
    )
