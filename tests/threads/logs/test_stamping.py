import asyncio
import json
import logging

import pytest
import structlog
from langgraph.checkpoint.memory import InMemorySaver

from tests.support import bank
from tests.threads.logs.lines import log, read, talkative
from timetravel.client import LogFilter, bind, log_context

CONFIG = {"configurable": {"thread_id": "t-1"}}


@pytest.fixture
def records(caplog):
    caplog.handler.addFilter(stamps := LogFilter())
    yield lambda: caplog.records
    caplog.handler.removeFilter(stamps)


def test_a_record_names_the_checkpoint_from_which_its_task_started(app, records):
    graph = app.graph(talkative)
    graph.invoke({}, CONFIG)
    assert [record.node for record in records()] == ["quote", "check", "pay"]
    for record in records():
        place = {n: getattr(record, n) for n in ("thread_id", "checkpoint_id", "checkpoint_ns")}
        (task,) = graph.get_state({"configurable": place}).tasks
        assert (task.name, task.id) == (record.node, record.task_id)


def test_bound_keys_follow_each_task_across_await_and_into_async_nodes(records):
    async def node(state):
        await asyncio.sleep(0)
        log.warning("node")

    graph = bank.line(work=node).compile(checkpointer=InMemorySaver())

    async def handle(name):
        with bind(thread_id=name), bind(order_id=name.upper()):
            await graph.ainvoke({}, {"configurable": {"thread_id": name}})
            log.warning("handler")

    async def serve():
        await asyncio.gather(handle("a"), handle("b"))

    asyncio.run(serve())
    found = sorted((r.thread_id, r.order_id, r.msg, r.node) for r in records())
    steps = (("handler", ""), ("node", "work"))
    assert found == [(name, name.upper(), *step) for name in "ab" for step in steps]
    assert log_context() == {}


def test_outside_a_run_the_stamps_are_empty_and_a_records_own_fields_are_kept(records):
    with bind(name="not the logger"):
        log.warning("hello")
    assert logging.Formatter("%(name)s [%(thread_id)s]").format(records()[0]) == "shop []"


def test_a_record_about_another_thread_gets_no_checkpoint_of_this_one(app, records):
    graph = bank.line(work=lambda state: log.warning("x", extra={"thread_id": "t-2"})).compile()
    app.graph(graph).invoke({}, CONFIG)
    assert [(record.thread_id, record.checkpoint_id) for record in records()] == [("t-2", "")]


def test_the_structlog_recipe_writes_lines_that_import_with_their_checkpoint(app, capsys):
    processors = [
        lambda logger, method, event: log_context() | event,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
        structlog.processors.JSONRenderer(),
    ]
    logger = structlog.wrap_logger(structlog.PrintLogger(), processors)
    graph = app.graph(bank.line(work=lambda state: logger.warning("stale", days=3)).compile())
    graph.invoke({}, CONFIG)
    (entry,) = read(written := capsys.readouterr().out)
    assert json.loads(written)["node"] == entry.node == "work"
    assert (entry.message, entry.level, entry.fields) == ("stale", 30, {"days": 3})
    assert (
        entry.checkpoint_id
        == graph.get_state(CONFIG).parent_config["configurable"]["checkpoint_id"]
    )
