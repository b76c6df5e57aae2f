"""Indexing a help centre, with one parallel task for each page."""

import operator
from dataclasses import dataclass
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Send

from .marks import SAFE

PAGES = {
    "returns": "Items can be returned within 30 days of delivery, in their original packaging.",
    "shipping": "Orders placed before noon leave the warehouse on the same day.",
    "payments": "We take cards and bank transfers. Refunds go back the way you paid.",
    "warranty": "Electrical goods are covered for two years, and furniture for five.",
    "sizing": "Coats and boots run small. If you are between sizes, take the larger one.",
}


@dataclass
class Network:
    """The run's context. It is not checkpointed, so an outage is over when a run is retried."""

    unavailable: frozenset[str] = frozenset()


class Link(TypedDict):
    url: str


class Page(Link):
    text: str


class Crawl(TypedDict, total=False):
    site: str
    urls: list[str]
    pages: Annotated[list[Page], operator.add]
    report: str


def read_sitemap(state: Crawl) -> Crawl:
    return {"urls": [f"{state['site']}/{name}" for name in PAGES]}


def fetch_page(state: Link, runtime: Runtime[Network]) -> Crawl:
    url = state["url"]
    if runtime.context and url in runtime.context.unavailable:
        raise ConnectionError(f"503 Service Unavailable from {url}")
    return {"pages": [Page(url=url, text=PAGES[url.rpartition("/")[2]])]}


def build_index(state: Crawl) -> Crawl:
    words = sum(len(page["text"].split()) for page in state["pages"])
    return {"report": f"Indexed {words} words from {len(state['pages'])} pages."}


def _fan_out(state: Crawl) -> list[Send]:
    return [Send("fetch_page", Link(url=url)) for url in state["urls"]]


builder = StateGraph(Crawl, context_schema=Network)
builder.add_node(read_sitemap, metadata=SAFE)
builder.add_node(fetch_page, input_schema=Link, metadata=SAFE)
builder.add_node(build_index, metadata=SAFE)
builder.add_edge(START, "read_sitemap")
builder.add_conditional_edges("read_sitemap", _fan_out, ["fetch_page"])
builder.add_edge("fetch_page", "build_index")
# A run that is given no context meets no outage. Said here, that needs no answer in the set-up.
graph = builder.compile(name="crawl").with_config(configurable={"unavailable": frozenset()})
