"""The dashboard as the application that owns a source sees it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Generator, Iterator
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig

from timetravel.runner.checkpoints import Saver
from timetravel.runner.event_loops import side_loop
from timetravel.runner.resume import LiveResume

from .events import Event, FeedPage, Pending
from .handover import HandedDecision
from .http import Dashboard, PushError
from .mirrors import Mirror, mirror

Config = RunnableConfig | None
_T = TypeVar("_T")


class Application:
    """An application's client for one source. Its token needs the role `application`.

    It makes no request until it is used.
    """

    def __init__(self, *, url: str, token: str, source: str, timeout: float = 10) -> None:
        self._endpoint = replace(Dashboard.of(url, token, source), timeout=timeout)
        self._mirrors: list[Mirror] = []

    def mirror(self, saver: Saver, **options: Any) -> Mirror:
        """As `timetravel.client.mirror`. `pending` then waits for what it has yet to send."""
        to = self._endpoint
        self._mirrors.append(mirror(saver, url=to.url, token=to.token, source=to.source, **options))
        return self._mirrors[-1]

    def _get(self, route: str, expect: str, **query: Any) -> dict[str, Any]:
        query["source"] = self._endpoint.source
        try:
            return self._endpoint.get(route, query, expect={expect})
        except PushError as error:
            if error.status != 404 or not self._mirrors:
                raise
        self._endpoint.send()  # a mirror's source is made by its first push
        return self._endpoint.get(route, query, expect={expect})

    def pending(self, thread_id: object) -> Pending:
        """Whether new input has to wait. Raises PushError where that cannot be told."""
        for saver in self._mirrors:
            if why := saver.shipper.flush_thread(str(thread_id), self._endpoint.timeout):
                raise PushError(f"The dashboard lacks some of this thread. {why}")
        found = self._get("feed/pending", "pending", thread_id=thread_id)
        return Pending(found["reviews"], found["runs"])

    def feed(self, after: int = 0, *, limit: int = 100, waiting: bool = False) -> FeedPage:
        """A page of events. Store its cursor once they are dealt with, and pass it as `after`."""
        found = self._get("feed", "cursor", after=after, limit=limit, waiting=waiting)
        events = list(map(Event.of, found["results"]))
        return FeedPage(events, found["cursor"], bool(found["next"]), found["expired"])

    def decisions(self) -> list[Event]:
        """The feed's decisions that nobody has taken, oldest first. It needs no stored cursor."""
        page = self.feed(waiting=True)
        events = page.events
        while page.more:
            page = self.feed(page.cursor, waiting=True)
            events += page.events
        return events

    async def apending(self, thread_id: object) -> Pending:
        return await asyncio.to_thread(self.pending, thread_id)

    async def afeed(self, after: int = 0, *, limit: int = 100, waiting: bool = False) -> FeedPage:
        return await asyncio.to_thread(self.feed, after, limit=limit, waiting=waiting)

    async def adecisions(self) -> list[Event]:
        return await asyncio.to_thread(self.decisions)

    def resume(self, decision: Event, graph: Any, config: Config = None, **options: Any) -> Any:
        """Carry out a decision through `graph.invoke`, at most once, or raise NotApplied.

        `options`, such as `context`, go to LangGraph. Saving edits and rejecting give None.
        """
        handed = HandedDecision(self._endpoint, decision, graph, config, options, sync=True)
        with _begun(handed) as run:
            return run.graph.invoke(**run.arguments) if run.resumes else None

    def stream(
        self, decision: Event, graph: Any, config: Config = None, **options: Any
    ) -> Generator[Any, None, None]:
        """As `resume`, through `graph.stream`. Read it to its end."""
        handed = HandedDecision(self._endpoint, decision, graph, config, options, sync=True)
        with _begun(handed) as run:
            if run.resumes:
                with closing(run.graph.stream(**run.arguments)) as chunks:
                    yield from chunks

    async def aresume(
        self, decision: Event, graph: Any, config: Config = None, **options: Any
    ) -> Any:
        handed = HandedDecision(self._endpoint, decision, graph, config, options, sync=False)
        async with _abegun(handed) as run:
            return await run.graph.ainvoke(**run.arguments) if run.resumes else None

    async def astream(
        self, decision: Event, graph: Any, config: Config = None, **options: Any
    ) -> AsyncGenerator[Any, None]:
        handed = HandedDecision(self._endpoint, decision, graph, config, options, sync=False)
        async with _abegun(handed) as run:
            if run.resumes:
                async with aclosing(run.graph.astream(**run.arguments)) as chunks:
                    async for chunk in chunks:
                        yield chunk


@contextmanager
def _begun(handed: HandedDecision) -> Iterator[LiveResume]:
    """Begin and finish on another thread's loop, which also saves while the caller runs nodes."""
    with side_loop() as loop:

        def wait(work: Coroutine[Any, Any, _T]) -> _T:
            return asyncio.run_coroutine_threadsafe(work, loop).result()

        try:
            yield wait(handed.begin())
        except BaseException as error:
            wait(handed.finish(error))
            raise
        wait(handed.finish(None))


@asynccontextmanager
async def _abegun(handed: HandedDecision) -> AsyncIterator[LiveResume]:
    try:
        yield await handed.begin()
    except BaseException as error:
        await handed.finish(error)
        raise
    await handed.finish(None)
