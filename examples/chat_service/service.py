"""A chat service whose customers get their reply after a review. README.md says how to run it."""

import asyncio
import logging
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated, Any

from agent import ACCOUNTS, build_agent, customer
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from timetravel.client import (
    Application,
    BadSignature,
    Event,
    NotApplied,
    PushError,
    verify_webhook,
)

log = logging.getLogger("chat")
HAND_OVER = os.environ.get("CHAT_MODE") == "hand-over"


class Chats:
    def __init__(self, agent: Any, dashboard: Application) -> None:
        self.agent, self.dashboard = agent, dashboard
        # These stand for your database and sockets. Keyed by message ID, so a repeat is harmless.
        self.replies: dict[str, dict[str, str]] = defaultdict(dict)
        self.cursor = 0
        self.turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def answer(self, thread_id: str, user_id: str, text: str) -> None:
        async with self.turns[thread_id]:
            # LangGraph would drop the paused refund without a word, and start on the new input.
            if await self.dashboard.apending(thread_id):
                raise HTTPException(409, "A colleague is still checking your last request.")
            config = {"configurable": {"thread_id": thread_id}, "metadata": {"user_id": user_id}}
            chunks = self.agent.astream(
                {"messages": [("user", text)]},
                config,
                context=customer(user_id),
                stream_mode="messages",
            )
            await self.relay(thread_id, chunks)

    async def relay(self, thread_id: str, chunks: AsyncIterator[Any]) -> None:
        replies = self.replies[thread_id]
        async for message, _ in chunks:
            if message.type in ("ai", "AIMessageChunk"):
                replies[message.id] = replies.get(message.id, "") + message.text

    def hear(self, event: Event) -> None:
        """The dashboard ran the graph, and says what came of it."""
        for message in event.data.get("messages") or ():
            if message["role"] == "ai":
                self.replies[event.thread_id][message["id"]] = message["content"]

    async def follow_feed(self) -> None:
        page = await self.dashboard.afeed(self.cursor)
        for event in page.events:
            self.hear(event)
        self.cursor = page.cursor

    async def take_decisions(self) -> None:
        """The reviewer has decided, and this service runs the graph."""
        for decision in await self.dashboard.adecisions():
            try:
                chunks = self.dashboard.astream(
                    decision,
                    self.agent,
                    context=customer(decision.keys["user_id"]),
                    stream_mode="messages",
                )
                await self.relay(decision.thread_id, chunks)
            except NotApplied as why:
                log.info("Run %s was left alone: %s", decision.run, why)
            except Exception:  # one customer's failure must not hold up the next
                log.exception("Run %s failed.", decision.run)


async def repeat(work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await work()
        except PushError as error:
            log.warning("%s", error)
        await asyncio.sleep(float(os.environ.get("CHAT_POLL", "1")))


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    url, token = os.environ["CHAT_DASHBOARD"], os.environ["CHAT_TOKEN"]
    dashboard = Application(url=url, token=token, source="chat")
    async with AsyncExitStack() as stack:
        if HAND_OVER:
            saver = stack.enter_context(dashboard.mirror(InMemorySaver()))
        else:
            saver = await stack.enter_async_context(AsyncSqliteSaver.from_conn_string("chat.db"))
            await saver.setup()
        chats = app.state.chats = Chats(build_agent(saver), dashboard)
        task = asyncio.create_task(repeat(chats.take_decisions if HAND_OVER else chats.follow_feed))
        stack.callback(task.cancel)
        yield


app = FastAPI(lifespan=lifespan)


def signed_in(x_user: Annotated[str, Header()]) -> str:
    """Stands for your own authentication."""
    if x_user not in ACCOUNTS:
        raise HTTPException(401, "There is no such user.")
    return x_user


User = Annotated[str, Depends(signed_in)]


@app.get("/chats/{chat}")
async def read(chat: str, user: User) -> list[str]:
    return list(app.state.chats.replies[f"{user}/{chat}"].values())


@app.post("/chats/{chat}")
async def write(chat: str, user: User, text: Annotated[str, Body(embed=True)]) -> list[str]:
    try:
        await app.state.chats.answer(f"{user}/{chat}", user, text)
    except PushError as error:
        log.warning("%s", error)
        raise HTTPException(503, "Please try again in a moment.") from None
    return await read(chat, user)


@app.post("/timetravel", status_code=204)
async def webhook(request: Request) -> None:
    try:
        event = verify_webhook(await request.body(), request.headers, os.environ["CHAT_SECRET"])
    except BadSignature as error:
        raise HTTPException(401, str(error)) from None
    if event["type"] == "run.ended" and not HAND_OVER:
        app.state.chats.hear(Event.of(event))
