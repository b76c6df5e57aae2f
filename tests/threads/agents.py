"""Agents as LangChain's and deepagents' docs write them, with a model that reads its script."""

from itertools import takewhile

from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolErrorMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool


class Script(BaseChatModel):
    """Answers a message with the rounds of calls that `rounds` has for it, and then in words."""

    rounds: dict

    @property
    def _llm_type(self):
        return "script"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *arguments, **options):
        since = list(takewhile(lambda message: message.type != "human", reversed(messages)))
        asked = messages[-len(since) - 1].text
        left = self.rounds.get(asked, [])[sum(message.type == "ai" for message in since) :]
        calls = [
            {"name": name, "args": args, "id": f"call-{len(messages)}-{at}"}
            for at, (name, args) in enumerate(left[0] if left else ())
        ]
        text = "" if calls else f"So: {since[0].text}" if since else f"You said: {asked}"
        usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
        reply = AIMessage(text, tool_calls=calls, usage_metadata=usage)
        return ChatResult(generations=[ChatGeneration(message=reply)])


@tool
def find_hotel(city: str, nights: int = 1, password: str = "") -> str:
    """Find a room."""
    if city == "Oslo":
        raise TimeoutError(f"supplier 4711{nights} timed out")
    return f"a room in {city}"


@tool
def charge(booking: str) -> str:
    """Charge for a booking."""
    raise LookupError(f"booking {booking} has no price")


@tool
def credit(account: str, cents: int) -> str:
    """Credit an account."""
    return f"credited {cents}"


def _tell_the_model(error, request):
    return str(error) if isinstance(error, TimeoutError) else None


ROUNDS = {
    "A hotel in Rome": [[("find_hotel", {"city": "Rome", "nights": 2})]],
    "A hotel in Oslo": [[("find_hotel", {"city": "Oslo", "nights": 2})]],
    "Oslo for longer": [[("find_hotel", {"city": "Oslo", "nights": 9})]],
    "Charge me": [[("charge", {"booking": "B-1234"})]],
    "My kettle is dented": [[("credit", {"account": "A-1", "cents": 900})]],
    "Plan my trip": [
        [("write_file", {"file_path": "/plan.md", "content": "Oslo, then Rome"})],
        [("task", {"subagent_type": "scout", "description": "A hotel in Oslo"})],
    ],
}


def agent(rounds=ROUNDS, middleware=()):
    review = HumanInTheLoopMiddleware({"credit": True})
    hooks = [*middleware, review, ToolErrorMiddleware(_tell_the_model)]
    return create_agent(Script(rounds=rounds), [find_hotel, charge, credit], middleware=hooks)


def deep_agent(rounds=ROUNDS, middleware=()):
    scout = {"name": "scout", "description": "Finds hotels.", "system_prompt": "Find hotels."}
    scout |= {"tools": [find_hotel], "middleware": [ToolErrorMiddleware(_tell_the_model)]}
    return create_deep_agent(
        Script(rounds=rounds),
        [charge, credit],
        subagents=[scout],
        middleware=middleware,
        interrupt_on={"credit": True},
    )


def say(text):
    return {"messages": [{"role": "user", "content": text}]}
