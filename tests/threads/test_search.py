import datetime as dt
import re

import pytest
from django.db import connection
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, MessagesState, StateGraph

from tests.support import bank
from tests.support.archives import on_both_archives
from tests.support.reviews import signed_in
from timetravel.archive import fulltext
from timetravel.archive.erasure import erase_thread
from timetravel.audit.events import SHELL
from timetravel.errors import Invalid
from timetravel.formats.words import PASSAGE_CHARS
from timetravel.models import LogLine, Passage
from timetravel.sources.actions import change_source
from timetravel.threads.actions import mark_complaint
from timetravel.threads.filters import ThreadFilter
from timetravel.threads.search import Search

chat = (
    StateGraph(MessagesState)
    .add_node("reply", lambda state: {"messages": [AIMessage(f"Reply {len(state['messages'])}")]})
    .add_edge(START, "reply")
    .compile()
)


def say(reviews, thread_id, *texts, **metadata):
    for text in texts:
        config = reviews.app.config(thread_id, **metadata)
        reviews.app.graph(chat).invoke({"messages": [HumanMessage(text)]}, config)
        reviews.sync()


def log(reviews, thread_id, message):
    line = LogLine.objects.create(
        digest="1",
        time=dt.datetime.now(dt.UTC),
        level=30,
        message=message,
        thread_id=thread_id,
        thread_digest=reviews.thread(thread_id).digest,
    )
    fulltext.add_lines([(line, message)])


def found(q="", **filters):
    threads = ThreadFilter({"q": q, **filters}, SHELL).require_valid().qs
    return sorted(thread.thread_id for thread in threads)


@on_both_archives
def test_a_phrase_is_found_however_it_is_pasted(reviews):
    say(
        reviews, "en", "Hello", "The parcel smelled of burnt lavender, didn't it? Café Straße 19.99"
    )
    say(reviews, "zh", "我的订单退款金额不对，请查一下ORD-77")  # noqa: RUF001
    say(reviews, "ja", "注文した商品がまだ届いていません")
    say(reviews, "other", "Lavender that was burnt. 款退 ガス")
    wanted = {
        "en": ["burnt lavender", "  BURNT\u00a0\n Lavender, ", "“smelled of”", "didn\u2019t it"],
        "zh": ["退款", "退款金额不对", "额", "不对 请查", "ord-77"],
        "ja": ["届いていません", "商品がまだ"],
    }
    wanted["en"] += ["cafe strasse", "19.99", "\uff50\uff41\uff52\uff43\uff45\uff4c", "burnt laven"]
    for thread_id, queries in wanted.items():
        assert [found(q) for q in queries] == [[thread_id]] * len(queries)
    for q in ("lavender burnt", '" OR 1=1 --', "a:* & !b", "NEAR(x y)", "*", "\\", "\x00", "カス"):
        assert (q, found(q)) == (q, [])
    with pytest.raises(Invalid, match="2,000 characters"):
        Search("x" * 2001)

    (hit,) = Search("BURNT lavender").hits([reviews.thread("en")]).values()
    step = reviews.thread("en").checkpoint_set.get(checkpoint_id=hit.key.checkpoint_id)
    assert (step.step, hit.place, hit.excerpt[1]) == (3, "messages", "burnt lavender")


@on_both_archives
@pytest.mark.slow
def test_state_values_errors_questions_and_log_lines_are_found_but_secrets_are_not(reviews):
    reviews.pause("approval", "asks", note="gift wrapped", tags=["fragile"])
    (reviews.app.folder / "fail").touch()
    reviews.app.start("transfer", "fails")
    with pytest.raises(ConnectionError):
        reviews.app.invoke("transfer", "fails", None)
    reviews.sync()
    log(reviews, "fails", "cache is stale")
    assert found("gift wrapped") == found("fragile") == found("send this transfer") == ["asks"]
    assert found("the bank is down") == found("cache is stale") == ["fails"]
    assert found("sk-planted-secret") == found(key="sk-planted-secret") == []
    opened = signed_in("viewer").get("/threads/", {"q": "cache is stale"}, follow=True)
    assert b"<mark>cache is stale</mark>" in opened.content


@on_both_archives
def test_business_keys_and_filters_narrow_the_list(reviews):
    say(reviews, "a", "hi", order_id="ORD-1042", user_id=77)
    say(reviews, "b", "hi", order_id="ORD-10421", user_id=78)
    reviews.pause("transfer", "c", note="N-5")
    for q in ("ORD-1042", " ord-1042. ", "order_id=ORD-1042", "order.id: ord-1042", "77"):
        assert (q, found(q)) == (q, ["a"])
    for complaint in (
        "order ORD-1042 got a wrong answer",
        "ORD-1042's refund",
        "订单ORD-1042的退款",
    ):
        assert found(complaint) == ["a"]
    mark_complaint(actor=SHELL, thread=reviews.thread("b"), reference="ZD-5551")
    assert found("zd-5551 ") == found(complaint="open") == ["b"]
    assert (found(key="user_id=78"), found(key="order_id=78")) == (["b"], [])
    assert (found(node="reply"), found(node="transfer_funds")) == (["a", "b"], ["c"])
    assert (found(graph="transfer"), found(graph="approval")) == (["c"], [])
    assert found("hi", key="77", status="done", source="bank") == ["a"]

    assert found(key="N-5") == []
    change_source(actor=SHELL, source=reviews.source, key_paths=["note"])
    reviews.pause("transfer", "d", note="N-6")
    assert (found(key="note=N-5"), found(key="N-6")) == (["c"], ["d"])
    assert reviews.thread("c").keys["note"] == "N-5"


def test_each_message_is_indexed_once_and_a_phrase_across_a_cut_is_found(reviews):
    long = "x " * (PASSAGE_CHARS // 2 - 4) + "over the very edge " + "y " * 2000 + "the end"
    say(reviews, "t-1", "one", "two", "three")
    assert Passage.objects.count() == 6
    say(reviews, "t-1", long)
    assert found("over the very edge") == found("the end") == ["t-1"]


@on_both_archives
def test_an_erased_thread_leaves_nothing_to_match(reviews):
    say(reviews, "t-1", "burnt lavender")
    log(reviews, "t-1", "more lavender")
    erase_thread(actor=SHELL, thread=reviews.thread(), reason="asked to")
    sqlite = connection.vendor == "sqlite"
    index = "timetravel_words WHERE words MATCH 'lavender'" if sqlite else "timetravel_passage"
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT count(*) FROM {index}")
        assert cursor.fetchone() == (0,)
    assert not LogLine.objects.exists()


def test_encrypted_text_is_indexed_only_if_the_source_opts_in(reviews, monkeypatch):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "k" * 32)
    reviews.app.saver.serde = EncryptedSerializer.from_pycryptodome_aes()
    reviews.app.start(bank.approval, note="burnt lavender")
    reviews.sync()
    assert (found("burnt lavender"), found("ORD-7"), Passage.objects.count()) == ([], ["t-1"], 0)
    source = change_source(actor=SHELL, source=reviews.source, index_encrypted=True)
    assert found("burnt lavender") == ["t-1"]
    change_source(actor=SHELL, source=source, index_encrypted=False)
    assert Passage.objects.count() == 0


@pytest.mark.slow
@on_both_archives
def test_a_common_word_is_paged_through_without_finding_every_match(reviews, monkeypatch):
    for name in ("t-0", "t-1", "t-2", "t-3", "a parcel", "t-5", "t-6", "t-7"):
        say(reviews, name, "hello" if name in ("t-2", "a parcel", "t-6") else f"{name}: my parcel")
    log(reviews, "t-6", "parcel lost")
    newest_first = ["t-7", "t-6", "t-5", "a parcel", "t-3", "t-1", "t-0"]
    assert found("parcel") == sorted(newest_first)
    assert found("a parc") == ["a parcel"]
    for name in ("threads.search.FEW", "pages.PAGE_SIZE", "threads.views.list.PAGE_SIZE"):
        monkeypatch.setattr(f"timetravel.{name}", 2)
    assert found("parcel") == sorted(newest_first)
    assert found("my parc") == ["t-0", "t-1", "t-3", "t-5", "t-7"]
    client = signed_in("viewer")
    pages = [client.get("/threads/", {"q": "parcel", "page": at}).text for at in (1, 2, 3, 4)]
    assert re.findall(r'class="copy"[^>]* value="([^"]+)', "".join(pages)) == newest_first
    assert [re.search(r"\d of (\w+)", page)[1] for page in pages] == ["many"] * 3 + ["7"]
    assert "<mark>parcel</mark> lost" in pages[0]
    assert "t-7: my <mark>parcel</mark>" in pages[0]
    assert [hit.place for hit in Search("parcel").within(reviews.thread("t-3"))] == ["messages"]
