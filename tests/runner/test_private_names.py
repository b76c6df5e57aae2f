"""LangGraph's and LangChain's private names stay in `compat` and `patches`."""

import ast
from pathlib import Path

import pytest

import timetravel
from timetravel.errors import Invalid
from timetravel.runner import patches

SOURCE = Path(timetravel.__file__).parent
ALLOWED = {"runner/compat.py", "runner/patches.py"}
# Python's and Django's own, which are public despite the underscore.
PUBLIC = {"_asdict", "_fields", "_replace", "_get_running_loop", "_meta"}
# They hold the names of channels in stored checkpoints.
STORED = ("formats/", "archive/compressing.py")
PATCHES = [value for value in vars(patches).values() if isinstance(value, patches.Patch)]
PATCHES += patches.SYNC_DURABILITY


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source, path=""):
    """Those that a module imports, reads from an object that is not its own, or uses as a key."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None)
            imported += [".".join(filter(None, [module, alias.name])) for alias in node.names]
    theirs = [name for name in imported if name.startswith(("langgraph", "langchain"))]
    found = {name for name in theirs if any(map(is_private, name.split(".")))}
    if not path.startswith(STORED):
        texts = [node.value for node in nodes if isinstance(node, ast.Constant)]
        found |= {text for text in texts if str(text).startswith(("__pregel", "__is_for_"))}
    if theirs or path.startswith("runner/"):
        own, used = set(PUBLIC), set()
        for node in nodes:
            match node:
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                    own.add(name)
                case ast.Attribute(ast.Name("self"), name):
                    own.add(name)
                case ast.Attribute(_, name):
                    used.add(name)
                case ast.Call(ast.Name("getattr" | "setattr" | "hasattr"), [_, given, *_]):
                    used.add(str(getattr(given, "value", "")))
        found |= set(filter(is_private, used - own))
    return found


def test_no_other_module_uses_a_private_name():
    paths = {str(file.relative_to(SOURCE)): file for file in SOURCE.rglob("*.py")}
    found = {path: private_names(file.read_text(), path) for path, file in paths.items()}
    assert {path: names for path, names in found.items() if names and path not in ALLOWED} == {}
    assert found["runner/compat.py"]


@pytest.mark.parametrize(
    "line",
    [
        "from langgraph._internal._typing import MISSING",
        "from langgraph.pregel import _runner",
        "import langchain_core._api",
        "graph._migrate_checkpoint(checkpoint)",
        "getattr(serde, '_allowed_msgpack_modules', None)",
        "config['__pregel_send']",
    ],
)
def test_each_kind_of_use_is_seen(line):
    assert private_names(line, "runner/example.py")


def test_each_attribute_has_one_patch_and_each_patch_finds_its_target():
    assert len({(patch.owner, patch.name) for patch in PATCHES}) == len(PATCHES)
    assert [patch.name for patch in PATCHES if not patch.exists()] == []
    assert all(patch in (*patches.EXPERIMENTS, *patches.PARALLEL_CALLS) for patch in PATCHES)


@pytest.mark.parametrize("owner", ["langgraph.pregel:Pregel", "langgraph.pregel:Gone", "gone"])
def test_a_patch_whose_target_is_missing_says_so_and_is_refused(owner):
    patch = patches.Patch(owner, "gone", lambda original: original)
    assert not patch.exists()
    with pytest.raises(Invalid, match="the installed version lacks"):
        patch.install()
