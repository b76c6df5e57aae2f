import pytest

from tests.accounts.masking import planted
from tests.support.api import Api
from tests.support.archives import on_both_archives
from tests.support.reviews import signed_in
from timetravel.archive import fulltext
from timetravel.archive.mask_versions import Outdated
from timetravel.audit.events import SHELL
from timetravel.conf import MaskingConfig
from timetravel.models import Passage, Review, Tag, Thread
from timetravel.sources.sync import sync_source
from timetravel.threads.filters import ThreadFilter
from timetravel.threads.tasks import TASKS


def derived():
    texts = [fulltext.text_of(passage) for passage in Passage.objects.all()]
    texts += [*Tag.objects.values_list("value"), *Thread.objects.values_list("keys")]
    return repr([texts, *Review.objects.values_list("title")])


def found(text):
    return sorted(thread.thread_id for thread in ThreadFilter({"q": text}, SHELL).qs)


def do_chores():
    for _, task in TASKS:
        task()


def test_nothing_that_is_derived_holds_a_secret(thread):
    assert "HUSH" not in derived()
    assert found("HUSH") == found("HUSHCARD-8") == found("api_key=HUSHconfig") == []
    assert found("my card is") == found("was declined on") == ["failed", "paused"]
    assert not Outdated()


def test_a_masked_business_key_keeps_the_digest_by_which_erasure_finds_its_threads(thread):
    digest = Tag.key_digest("card", "HUSHCARD-8")
    assert list(Tag.objects.filter(digest=digest).values_list("value", flat=True)) == ["", ""]
    assert not ThreadFilter({"key": "card=HUSHCARD-8"}, SHELL).require_valid().qs.exists()
    assert not ThreadFilter({"error": digest}, SHELL).require_valid().qs.exists()
    assert found("please find HUSHCARD-8 for me") == []


@pytest.mark.slow
@on_both_archives
def test_a_new_rule_holds_at_once_and_the_index_is_then_built_again(rules, plant, configure):
    configure(masking=MaskingConfig())
    plant()
    assert found("HUSHssn") == found("HUSHCARD-8") == found("HUSHCARD-9") == ["failed", "paused"]

    rules()
    assert found("HUSHssn") == found("HUSHCARD-8") == found("HUSHCARD-9") == []
    client = signed_in("viewer")
    assert "being built again" in client.get("/threads/?q=card").text
    assert "HUSH" not in client.get("/threads/").text + client.get("/threads/1/").text
    assert "HUSH" not in repr(Api().get("threads/"))
    assert Api().get("threads/", key="HUSHCARD-8")[1]["results"] == []

    do_chores()
    assert "HUSH" not in derived()
    assert found("my card is") == found("was declined on") == ["failed", "paused"]
    assert not Outdated()

    configure(masking=MaskingConfig())
    do_chores()
    assert found("HUSHssn") == found("HUSHCARD-9") == ["failed", "paused"]


def test_what_a_process_without_the_rules_wrote_is_derived_again(thread, app, rules, configure):
    configure(masking=MaskingConfig())
    planted.start(app, "paused", "Bob")
    sync_source(thread.source)
    rules()
    assert "HUSH" in derived()
    assert found("HUSHssn") == []
    assert found("my card is") == ["failed"]
    do_chores()
    assert "HUSH" not in derived()
    assert found("I am Bob") == ["paused"]
