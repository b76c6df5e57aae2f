"""The long-term store as an experiment sees it: reads go through, and writes stay here."""

from collections.abc import Generator, Iterable
from typing import Any

from langgraph.store.base import (
    BaseStore,
    GetOp,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchOp,
)
from langgraph.store.memory import InMemoryStore

Place = tuple[tuple[str, ...], str]


class ShieldedStore(BaseStore):
    """`written` holds what the experiment has put so far, with None for what it deleted."""

    supports_ttl = True

    def __init__(self, real: BaseStore, written: dict[Place, Any]) -> None:
        self._real, self._own, self._written = real, InMemoryStore(), written
        self._own.batch([PutOp(*place, value) for place, value in written.items()])

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        plan = self._plan(ops)
        try:
            read = next(plan)
            while True:
                read = plan.send(self._real.batch([read])[0])
        except StopIteration as done:
            return list(done.value)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        plan = self._plan(ops)
        try:
            read = next(plan)
            while True:
                read = plan.send((await self._real.abatch([read]))[0])
        except StopIteration as done:
            return list(done.value)

    def _plan(self, ops: Iterable[Op]) -> Generator[Op, Any, list[Any]]:
        """Yields each read of the real store. Refreshing a time to live would be a write."""
        results: list[Any] = []
        for op in ops:
            if isinstance(op, PutOp):
                self._written[op.namespace, op.key] = op.value
                results += self._own.batch([PutOp(op.namespace, op.key, op.value)])
            elif isinstance(op, GetOp) and (op.namespace, op.key) in self._written:
                results += self._own.batch([op])
            elif isinstance(op, GetOp):
                results.append((yield op._replace(refresh_ttl=False)))
            elif isinstance(op, SearchOp):
                wide = op._replace(offset=0, limit=op.offset + op.limit + len(self._written))
                real = yield wide._replace(refresh_ttl=False)
                kept = [item for item in real if (item.namespace, item.key) not in self._written]
                own: Any = self._own.batch([wide._replace(query=None)])[0]
                results.append([*own, *kept][op.offset : op.offset + op.limit])
            elif isinstance(op, ListNamespacesOp):
                listing = op._replace(offset=0, limit=op.offset + op.limit)
                names: Any = self._own.batch([listing])[0]
                found = sorted({*(yield listing), *names})
                results.append(found[op.offset : op.offset + op.limit])
            else:
                raise TypeError(f"An experiment's store does not know {type(op).__name__}.")
        return results
