"""The event loops of a process that runs graphs.

An application's code may be bound to the thread that imported it, and to that thread's loop. So it
all runs on the main thread: async code in the loop, and sync code while the loop stands still. The
store has a loop in another thread, which serves both.
"""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")

_calls: contextvars.ContextVar[list[Callable[[], None]]] = contextvars.ContextVar("sync_calls")


def current_loop() -> asyncio.AbstractEventLoop:
    """This thread's loop, or a new one if the application's code has closed or unset it."""
    with suppress(RuntimeError):
        if not (loop := asyncio.get_event_loop()).is_closed():
            return loop
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    return loop


def drive(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine in this thread's loop, stopping the loop for each `outside_loop` call."""
    loop, context = current_loop(), contextvars.copy_context()
    calls: list[Callable[[], None]] = []
    context.run(_calls.set, calls)
    task = context.run(loop.create_task, work)
    task.add_done_callback(stop := lambda _: loop.stop())
    try:
        while not task.done():
            loop.run_forever()
            while calls:
                context.run(calls.pop())
                asyncio.set_event_loop(loop)  # `asyncio.run` leaves the thread without one
    finally:
        task.remove_done_callback(stop)
    return task.result()


async def outside_loop(function: Callable[[], T]) -> T:
    """Call sync code where no loop is running: on this thread under `drive`, else on another."""
    calls = _calls.get(None)
    if calls is None:
        return await asyncio.to_thread(function)
    result: Future[T] = Future()
    loop = asyncio.get_running_loop()
    returned = loop.create_future()

    def call() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)
        returned.set_result(None)

    calls.append(call)
    loop.stop()
    await returned
    return result.result()


@contextmanager
def side_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """A running loop in a thread of its own."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="timetravel-store", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def in_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Await a coroutine in the given loop, which may be another thread's."""
    if loop is asyncio.get_running_loop():
        return await work
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


async def work_and_close(
    work: Awaitable[object], stack: AsyncExitStack
) -> tuple[Exception | None, Exception | None]:
    """Await the work, and close what it opened. Gives what each of the two raised."""
    raised: Exception | None = None
    try:
        async with stack:
            try:
                await work
            except Exception as error:
                raised = error  # kept here, since a hook's context manager may swallow it
                raise
    except Exception as error:
        if error is not raised:
            return raised, error
    return raised, None
