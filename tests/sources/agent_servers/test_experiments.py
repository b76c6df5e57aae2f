"""Experiments and suites on a server's threads, with the graph's code at hand."""

import datetime as dt
import enum
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import pytest
from django.core.management import call_command
from langchain_core.messages import AIMessage
from pydantic import BaseModel, SecretStr

from tests.archive.reading import head, ingest, thread
from tests.experiments.support import ENGINEER, Experiments, before, values
from tests.support.agent_servers import SERVED, on_both_servers
from timetravel.experiments.suites.actions import save_case
from timetravel.models import SetupAnswer
from timetravel.runner.json_values import Restorer
from timetravel.runner.protocol.specs import spec_from_target
from timetravel.runner.values import Misfit

APPROVAL = {"decisions": [{"type": "approve"}]}


@pytest.fixture
def local(archive, app, host):
    """Gives a dashboard that has the code of these graphs."""
    with Experiments(app, host) as found:

        def load(*names):
            found.load(*(spec_from_target(f"{name}=graphs.py:{name}", SERVED) for name in names))
            return found

        yield load


def ended(experiment):
    assert experiment.run.status == "succeeded", experiment.run.error
    return experiment.ending


@on_both_servers
def test_typed_fields_joins_and_subgraphs_run_as_they_did(server, local):
    invoice, nested = server.start("invoice"), server.start("nested")
    # Saved in the background, a join's channel can hold what only the next step adds to it.
    spread = server.start("spread", durability="sync")
    scanned = server.start("invoice", {"amount": 0})
    ingest(server.url)
    lab = local("invoice", "spread", "nested")

    fork = lab.fork("add_up", thread=thread(invoice), edits={"amount": 2})
    assert (ended(fork), values(fork)["log"]) == ("done", ["6.00 by 2030-02-01"])
    refused = lab.fork("file", thread=thread(scanned)).run
    assert (refused.status, "scan holds bytes" in refused.error) == ("refused", True)
    assert ended(lab.fork("file", thread=thread(scanned), unset=["scan"])) == "done"

    replay = lab.fork("slower", thread=thread(spread))  # `quick` has reached the join already
    assert (ended(replay), values(replay)) == ("done", head(spread)["values"])
    assert "the arguments that part was sent" in lab.fork("part", thread=thread(spread)).run.error
    again = lab.fork("part", thread=thread(spread), as_node="split")
    assert (ended(again), values(again)) == ("done", head(spread)["values"])

    inside = lab.fork("confirm", thread=thread(nested), context={"tenant": "acme"})
    assert ended(inside) == "question"
    declined = lab.answer(inside, "no")
    assert (ended(declined), values(declined)["log"][-2:]) == ("done", ["receipt", "closed"])
    assert server.status(nested) == "interrupted"


@on_both_servers
def test_recorded_results_stand_in_for_guarded_calls_also_in_a_suite(
    server, local, tmp_path, capsys
):
    invoice, agent = server.start("invoice"), server.start("agent")
    server.run(agent, "agent", command={"resume": APPROVAL})
    ingest(server.url)
    lab = local("invoice", "agent")
    SetupAnswer.objects.filter(name__in=["quote", "add_up"]).update(answer="guarded")

    replay = lab.fork("quote", thread=thread(invoice))
    assert (ended(replay), values(replay)["log"]) == ("done", head(invoice)["values"]["log"])
    assert [effect["action"] for effect in replay.run.result["effects"]] == ["recorded"] * 2
    approved = lab.answer(lab.fork("model", thread=thread(agent), nth=0), APPROVAL)
    assert ended(approved) == "done"
    assert values(approved)["messages"][-1]["content"] == "Done: Refunded 900 cents"
    assert approved.run.result["effects"] == [
        {"kind": "tool", "name": "refund", "action": "recorded"}
    ]

    for thread_id, node in ((agent, "__start__"), (invoice, "add_up")):
        start = before(thread(thread_id), node).checkpoint_id
        save_case(
            actor=ENGINEER, suite="s", thread=thread(thread_id), checkpoint_id=start, name=node
        )
    call_command("suite", "export", "s", exported := tmp_path / "s.json")
    graphs = [f"--graph={name}={SERVED}/graphs.py:{name}" for name in ("invoice", "agent")]
    call_command("suite", "run", exported, *graphs)
    assert "2 passed" in capsys.readouterr().out
    assert len(server.payments(agent)) == 1
    assert not Path("ledger").exists()


class Stage(enum.Enum):
    OPEN = 1


class Price(BaseModel):
    amount: Decimal


class Gift(BaseModel):
    note: str


@dataclass
class Order:
    stages: set[Stage]
    prices: dict[int, Price | Gift]


@pytest.mark.parametrize(
    ("declared", "data", "value"),
    [
        (dt.date, [2030, 1, 31], dt.date(2030, 1, 31)),
        (dt.timedelta | None, [0, 90, 0], dt.timedelta(seconds=90)),
        (dt.timedelta, "PT1M30S", dt.timedelta(seconds=90)),
        (dt.datetime, "2030-01-31T08:00:00", dt.datetime(2030, 1, 31, 8)),
        (Decimal, 250, 250),
        (int, 2.5, 2.5),
        (Decimal | str, "free", "free"),
        (Literal[Stage.OPEN, "shut"], 1, Stage.OPEN),
        (list[dict], [AIMessage("Hi", id="1")], [AIMessage("Hi", id="1").model_dump()]),
        (
            Order,
            {"stages": [1], "prices": {"7": {"amount": "2.50"}}},
            Order({Stage.OPEN}, {7: Price(amount=Decimal("2.50"))}),
        ),
    ],
)
def test_json_becomes_the_declared_type(declared, data, value):
    restorer = Restorer()
    assert (repr(restorer.value(declared, data, "field")), restorer.untyped) == (repr(value), [])


@pytest.mark.parametrize(
    ("declared", "data", "reason"),
    [
        (Decimal | str, "2.50", r"any of its types \(Decimal or str\)"),
        (float, None, "NaN"),
        (list[bytes], ["UERG"], r"field\[0\] holds bytes"),
        (SecretStr, "**********", "a secret"),
        (Price, {"amount": "1", "vat": "0.2"}, "'vat', which a Price has not"),
        (dt.date, "soon", "cannot be made a date"),
    ],
)
def test_json_that_does_not_tell_its_value_is_refused(declared, data, reason):
    with pytest.raises(Misfit, match=reason):
        Restorer().value(declared, data, "field")


def test_what_has_no_declared_type_is_named():
    restorer, data = Restorer(), {"due": "2030-01-31", "count": 1}
    assert restorer.value(dict[str, Any], data, "extra") == data
    assert restorer.untyped == ["extra.due"]
