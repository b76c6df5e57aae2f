"""Graphs that nobody has set up. A real effect is a line in the application's ledger file."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    before_model,
)
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Send, interrupt

from tests.experiments.agents import Obedient
from tests.experiments.graphs import State, effect, folder, line, note, pay, refund


def price(state):
    api_key = "HUSHplain"
    password: str = "HUSHtyped"
    return {"log": ["price"], "total": len(api_key + password)}


shop = line(price=price, pay=pay).compile()
grown = line(price=price, pay=pay, mail=lambda state: effect("mailed")).compile()

_marked = StateGraph(State).add_node(price, metadata={"timetravel_safe": True})
_marked.add_node(pay, metadata={"timetravel_guarded": True})
marked = _marked.add_edge(START, "price").add_edge("price", "pay").compile()

_fanned = StateGraph(State).add_node("work", lambda item: effect(f"work {item}") or {"total": item})
fanned = _fanned.add_conditional_edges(
    START, lambda _: [Send("work", 1), Send("work", 2)]
).compile()

impostor = line(model=pay, tools=note("tools")).compile()
nested = line(pay=note("outer"), billing=line(pay=pay).compile()).compile()


def _builds(state):
    """Catches everything, as careless code does."""
    try:
        return line(pay=pay).compile().invoke({"amount": state["amount"]})
    except Exception:
        return {"seen": "gave up"}


building = line(build=_builds).compile()


def _calls_another_thread(state):
    other = line(pay=pay).compile(checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "other", "folder": str(folder())}}
    with ThreadPoolExecutor() as pool:
        pool.submit(other.invoke, {"amount": state["amount"]}, config).result()


foreign = line(pay=note("outer"), call=_calls_another_thread).compile()


def _fails(state):
    raise ConnectionError("the bank is down")


_handled = StateGraph(State).add_node("charge", _fails, error_handler=lambda state: pay(state))
handled = _handled.add_edge(START, "charge").compile()


@task
def charge(amount):
    effect(f"charged {amount}")
    return "charged"


@entrypoint()
def workflow(order):
    return charge(order["amount"]).result()


@task
async def charge_later(amount):
    effect(f"charged {amount}")


@entrypoint()
async def awaiting(order):
    with suppress(Exception):
        await charge_later(order["amount"])


@before_model
def bill(state, runtime):
    effect("billed")


class Counting(ModelCallLimitMiddleware):
    """A subclass may change what the library's hooks do."""


def agent(*middleware):
    return create_agent(Obedient(), [refund], middleware=middleware)


plain_agent = agent(ModelCallLimitMiddleware(run_limit=9), HumanInTheLoopMiddleware({"x": True}))
billing_agent = agent(bill)


class Delegating(BaseChatModel):
    @property
    def _llm_type(self):
        return "delegating"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *arguments, **options):
        reply = AIMessage("Done.")
        if messages[-1].text == "delegate":
            args = {"description": "check it", "subagent_type": "clerk"}
            reply = AIMessage("", tool_calls=[{"id": "call-1", "name": "task", "args": args}])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def deep():
    from deepagents import create_deep_agent  # it takes seconds to import

    clerk = {"name": "clerk", "description": "Checks.", "system_prompt": "Check.", "tools": []}
    return create_deep_agent(Delegating(), subagents=[clerk | {"middleware": [bill]}])


@dataclass
class Mode:
    dry_run: bool = False


@dataclass
class WiderMode(Mode):
    tenant: str = "main"


def _transfer(state, runtime: Runtime[Mode]):
    interrupt("Pay?")
    if (folder() / "fail").exists():
        raise ConnectionError("the bank is down")
    effect("simulated" if runtime.context.dry_run else "paid")
    return {"seen": get_config()["configurable"]["thread_id"][:1]}


careful = line(context=Mode, transfer=_transfer).compile()
wider = line(context=WiderMode, transfer=_transfer).compile()
