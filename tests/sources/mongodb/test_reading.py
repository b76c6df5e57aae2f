"""What is particular to reading MongoDB. The rest is in the contract test."""

import datetime as dt
import json
import re
import shutil
import sys
from urllib.parse import urlsplit

import pytest
from bson import ObjectId
from django.db import connection
from langgraph.checkpoint.mongodb import MongoDBSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Command, interrupt
from pymongo.synchronous.srv_resolver import _SrvResolver

from tests.archive.reading import (
    archive_bytes,
    fresh_picture,
    head,
    ingest,
    open_reviews,
    picture,
    report,
    rows_of,
    thread,
)
from tests.archive.test_storage import rebuilt
from tests.support import bank
from tests.support.api import Api
from tests.support.dashboards import wait_for
from tests.support.mongodb import MongoApplication, on_both_mongodbs, on_mongodb, run_mongod
from tests.support.reviews import signed_in
from tests.support.servers import free_port
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.status import derive_outdated
from timetravel.audit.events import SHELL
from timetravel.audit.retention.targets import BusinessKey
from timetravel.conf import QueueConfig
from timetravel.errors import Conflict, Invalid, SourceError
from timetravel.formats.decoder import decode
from timetravel.formats.values import MASK, plain
from timetravel.models import Deletion, Review, Revision, Source
from timetravel.reviews.context import ReviewContext
from timetravel.reviews.policies import takes_two_as_asked
from timetravel.sources.actions import change_source
from timetravel.sources.backends import parse_address
from timetravel.sources.backends.mongodb.changes import HashTracker
from timetravel.sources.sync import sync_source

PASSWORD = "hunter2-planted"
KEY = "0123456789abcdef"
three_questions = bank.line(
    fill=lambda state: {"log": [interrupt("Name?"), interrupt("Age?"), interrupt("Town?")]}
).compile()


def by_slot(rows):
    return sorted(rows, key=lambda row: (*row.key, getattr(row, "order", ())))


def test_a_url_is_shown_without_its_secrets_and_asks_no_server():
    typed = f"MongoDB+SRV://ann:{PASSWORD}@db.invalid/app?tlsCertificateKeyFilePassword=planted"
    address = parse_address(typed)
    assert address.shown == "mongodb+srv://ann@db.invalid/app"
    assert address.target == typed.replace("MongoDB+SRV", "mongodb+srv")
    place = address.backend.place
    assert place("mongodb://ann@B,a:27017/admin") == place("mongodb://bob@a,b:27017/")
    assert parse_address("mongodb://[::1]:27018").shown == "mongodb://[::1]:27018/"
    for password in ("pl/anted", "pl@anted", "12?planted", "12/planted", "p@anted?x="):
        with pytest.raises(Invalid, match="percent-encoded") as raised:
            parse_address(f"mongodb://ann:{password}@db.invalid/app")
        assert "anted" not in str(raised.value)


def test_without_the_driver_one_line_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymongo", None)
    with pytest.raises(SourceError, match=r"^MongoDB needs .* 'path/to/timetravel\[mongodb\]'$"):
        parse_address(f"mongodb://127.0.0.1:{free_port()}").open()


@on_both_mongodbs
def test_the_role_read_is_enough_for_an_exact_copy(following, app):
    app.start("nested")
    app.checkpoints.drop_indexes()
    before = app.rows()
    sync = following(app.address_as("read", PASSWORD))
    source = sync.source
    assert (source.name, source.schema) == (
        app.db.name,
        f"{app.db.name}/checkpoints/checkpoint_writes",
    )
    assert app.rows() == before
    assert PASSWORD.encode() not in archive_bytes()
    assert thread().keys["order_id"] == "ORD-7"

    checkpoints, writes = map(by_slot, rebuilt(thread()))
    assert by_slot(checkpoints + writes) == by_slot(rows_of(app.address))
    assert {row.body for row in checkpoints} == {
        (found["type"], found["checkpoint"]) for found in app.checkpoints.find()
    }
    assert {row.checkpoint_id: plain(decode(row.metadata)) for row in checkpoints} == {
        saved.checkpoint["id"]: saved.metadata for saved in app.saver.list(None)
    }
    app.invoke("nested", "t-1", Command(resume=True))
    sync.run(census=False)
    assert picture(source) == fresh_picture(app.address)
    with pytest.raises(Conflict, match="already attached"):
        ingest(app.address.replace(f"/{app.db.name}?", "/?"), schema=app.db.name, name="again")


@on_mongodb
def test_the_page_and_the_api_attach_it_and_never_show_its_password(archive, app, monkeypatch):
    app.start("form")
    url, admin = app.address_as("read", PASSWORD), signed_in("admin")
    tested = admin.post("/sources/add/", {"address": url, "action": "test"}).text
    assert "It has 1 thread and 2 checkpoints." in tested
    refused = admin.post("/sources/add/", {"address": url.replace("hunter2", "wrong")}).text
    assert "Authentication failed" in refused
    attached = admin.post("/sources/add/", {"address": url}, follow=True).text
    assert "MongoDB" in attached

    # A seed list is looked up in the DNS, whose answer is scripted.
    found = [("127.0.0.1", urlsplit(url).port)]
    monkeypatch.setattr(_SrvResolver, "get_hosts", lambda self: found)
    monkeypatch.setattr(_SrvResolver, "get_options", lambda self: None)
    seeded = re.sub(r"mongodb:(.*)@[^/]*", r"mongodb+srv:\1@db.example.invalid", url)
    status, reply = Api().post("sources/attach/", {"address": f"{seeded}&tls=false"})
    assert (status < 300, reply["kind"]) == (True, "mongodb")
    source = Source.objects.get()
    assert (source.address[:14], sync_source(source).checkpoints) == ("mongodb+srv://", 2)
    assert "-planted" not in tested + refused + attached + str(reply) + admin.get("/sources/").text
    assert PASSWORD.encode() not in archive_bytes()


@pytest.mark.parametrize("app", ["mongodb_set"], indirect=True)
def test_a_replica_set_is_followed_after_a_lost_token_and_with_no_right_to_watch(following, app):
    app.start("form")
    sync = following(app.address)
    app.invoke("form", "t-1", Command(resume="Ada"))
    sync.cursor["token"] = {"_data": "00"}
    sync.run(census=False)
    assert open_reviews() == ["Age?"]

    rights = [
        {"resource": {"db": app.db.name, "collection": name}, "actions": ["find"]}
        for name in ("checkpoints", "checkpoint_writes")
    ]
    rights.append(
        {
            "resource": {"db": app.db.name, "collection": ""},
            "actions": ["listCollections", "listIndexes"],
        }
    )
    app.db.command("createRole", "narrow", privileges=rights, roles=[])
    sync = following(app.address_as("narrow", PASSWORD))
    app.invoke("form", "t-1", Command(resume="36"))
    sync.run(census=False)
    assert (open_reviews(), "token" in sync.cursor) == ([], False)


@on_both_mongodbs
@pytest.mark.parametrize("kept_open", [True, False])
def test_documents_that_change_in_place_or_have_any_id_arrive(following, app, kept_open):
    app.invoke(three_questions, "t-1", {"note": ""})
    app.invoke(three_questions, "t-1", Command(resume="Ada"))
    app.start("plain", "done")
    sync = following(app.address)

    def turn():
        sync.run(census=False) if kept_open else sync_source(sync.source)
        assert picture(sync.source) == fresh_picture(app.address)

    count = app.writes.count_documents({})
    app.invoke(three_questions, "t-1", Command(resume="36"))
    assert app.writes.count_documents({}) == count
    turn()
    assert open_reviews() == ["Town?"]

    oldest = list(app.saver.list(app.config("done")))[-2]
    oldest.checkpoint["channel_values"]["note"] = "by hand"
    app.saver.put(oldest.parent_config, oldest.checkpoint, oldest.metadata, {})
    turn()
    assert report("done")["checkpoints"][1]["values"]["note"] == "by hand"
    assert Revision.objects.filter(thread=thread("done")).count() == 1

    # As from hosts whose clocks are a day out, and from a tool that makes its own IDs.
    for name, hours in (("ahead", 24), ("behind", -24), ("own", None), ("on time", 0)):
        for collection in (app.checkpoints, app.writes):
            for found in list(collection.find({"thread_id": "t-1"})):
                time = ObjectId.from_datetime(
                    dt.datetime.now(dt.UTC) + dt.timedelta(hours=hours or 0)
                )
                made = ObjectId(time.binary[:4] + ObjectId().binary[4:])
                collection.insert_one(
                    found | {"thread_id": name, "_id": str(made) if hours is None else made}
                )
        turn()
    assert open_reviews() == ["Town?"] * 5


@on_both_mongodbs
def test_an_idle_store_has_none_of_its_documents_read(following, app):
    app.start("nested")
    sync = following(app.address)
    wait_for(lambda: sync.run(census=False).unchanged)
    app.db.command("profile", 2)
    for _ in range(3):
        assert sync.run(census=False).unchanged
    app.db.command("profile", 0)
    assert sync.store.rest_after(scan_seconds=1) == 0
    commands = list(app.db["system.profile"].find({"appName": "timetravel"}))
    assert 0 < len(commands) <= 9
    ours = [found for found in commands if found["op"] != "getmore"]  # that reads the oplog's end
    assert sum(found.get("docsExamined", 0) + found.get("keysExamined", 0) for found in ours) == 0


@on_mongodb
def test_between_scans_a_glance_finds_new_threads_and_replaced_questions(following, app):
    sync = following(app.address)
    app.start("plain", "first")
    sync.run()
    cursor = dict(sync.cursor)
    app.invoke(three_questions, "t-1", {"note": ""})
    for question, answer in (("Name?", "Ada"), ("Age?", "36"), ("Town?", "Oslo")):
        sync.glance()
        assert open_reviews() == [question]
        app.invoke(three_questions, "t-1", Command(resume=answer))
    sync.glance()
    assert (sync.cursor, sync.store.glance([])) == (cursor, [])
    assert picture(sync.source) == fresh_picture(app.address)


@on_mongodb
def test_a_new_pause_does_not_wait_for_a_long_scan(following, app, monkeypatch):
    app.start("plain", "first")
    sync, hashing = following(app.address), HashTracker._hash

    def until_the_review_is_open(*arguments):
        try:
            wait_for(open_reviews)
        finally:
            connection.close()
        return hashing(*arguments)

    monkeypatch.setattr(HashTracker, "_hash", until_the_review_is_open)
    app.start("form")
    sync.run(census=False)
    assert picture(sync.source) == fresh_picture(app.address)
    assert sync.run(census=False).unchanged


@on_both_mongodbs
def test_what_expires_is_kept_and_marked_whichever_collection_is_first(following, app):
    app.saver = MongoDBSaver(app.saver.client, app.db.name, ttl=3600)
    app.start("approval")
    app.start("form", "kept")
    sync, before = following(app.address), report()
    long_ago = {"$set": {"created_at": dt.datetime(2001, 1, 1, tzinfo=dt.UTC)}}
    for collection in (app.writes, app.checkpoints):
        assert report() == before
        collection.update_many({"thread_id": "t-1"}, long_ago)
        wait_for(lambda collection=collection: not collection.find_one({"thread_id": "t-1"}))
        sync.run()
    wait_for(lambda: sync.run() and report()["deleted"])
    assert [found["values"] for found in report()["checkpoints"]] == [
        found["values"] for found in before["checkpoints"]
    ]
    assert thread().write_set.filter(channel="__interrupt__").exists()
    assert (open_reviews(), Revision.objects.count()) == (["Name?"], 0)


@on_both_mongodbs
def test_collections_that_are_restored_bring_their_question_back(following, app):
    app.start("form")
    dump = {name: list(app.db[name].find()) for name in app.db.list_collection_names()}
    app.invoke("form", "t-1", Command(resume="Ada"))
    app.start("plain", "later")
    sync = following(app.address)
    change_source(actor=SHELL, source=sync.source, follow_deletions=True)
    app.saver.client.drop_database(app.db.name)
    with pytest.raises(SourceError, match="no LangGraph checkpoint collections"):
        sync_source(sync.source)
    assert Source.objects.get().trouble == "cannot be read: its store is gone"
    for name, documents in dump.items():
        app.db[name].insert_many(documents)
    sync.run(census=False)
    assert (open_reviews(), report("later")["deleted"]) == (["Name?"], True)
    assert Deletion.objects.get().state == Deletion.State.RESTORED
    assert ingest(app.address) == sync.source


@pytest.mark.slow
@pytest.mark.parametrize("replica_set", [False, True])
def test_a_server_that_starts_from_older_files_is_followed(watcher, tmp_path, replica_set):
    with run_mongod(replica_set=replica_set) as server:
        with MongoApplication(server.url("app"), tmp_path) as app:
            app.start("form")
            server.client.admin.command("fsync", lock=True)
            shutil.copytree(server.data, tmp_path / "backup")
            server.client.admin.command("fsyncUnlock")
            app.invoke("form", "t-1", Command(resume="Ada"))
        ingest(app.address)
        watcher.start()
        server.stop()
        shutil.rmtree(server.data)
        shutil.copytree(tmp_path / "backup", server.data)
        server.launch()
        wait_for(lambda: open_reviews() == ["Name?"] and not Source.objects.get().error)


@on_mongodb
def test_other_names_are_found_or_asked_for(archive, app, tmp_path):
    bare = app.address_as("read", PASSWORD).replace(f"/{app.db.name}?", "/?")
    app.db.orders.insert_one({"thread_id": "not a checkpoint"})
    for collection in (app.checkpoints, app.writes):
        collection.drop()
    for team in ("a", "b"):
        names = {"checkpoint_collection_name": team, "writes_collection_name": f"{team}.writes"}
        with MongoApplication(app.address, tmp_path, **names) as other:
            other.start("form", team)
        if team == "a":
            first = ingest(bare)
            assert (first.name, first.schema) == (app.db.name, f"{app.db.name}/a/a.writes")
    with pytest.raises(SourceError, match=r"several sets .*/a/a\.writes.*CHECKPOINTS/WRITES"):
        ingest(bare)
    with pytest.raises(SourceError, match=r"no LangGraph checkpoint collections in '.*/b/typo'"):
        ingest(bare, schema=f"{app.db.name}/b/typo")
    with pytest.raises(SourceError, match=r"no LangGraph checkpoint collections in '.*/b/orders'"):
        ingest(bare, schema=f"{app.db.name}/b/orders")
    second = ingest(bare, schema=f"{app.db.name}/b/b.writes", name="b")
    assert (second.threads.get().thread_id, second.read_only) == ("b", False)


@on_mongodb
def test_what_older_savers_and_other_tools_wrote_is_read_or_labelled(archive, app):
    for name in ("old", "7", "foreign", "broken", "odd"):
        app.start("nested", name)
    for saved in app.saver.list(app.config("old")):
        where = {"checkpoint_id": saved.checkpoint["id"]}
        as_json = {name: json.dumps(value).encode() for name, value in saved.metadata.items()}
        as_json["parents"] = {
            k: json.dumps(v).encode() for k, v in saved.metadata["parents"].items()
        }
        app.checkpoints.update_one(where, {"$set": {"metadata": as_json}})
    for collection in (app.checkpoints, app.writes):
        collection.update_many({"thread_id": "7"}, {"$set": {"thread_id": 7}})
        collection.update_many({"thread_id": "odd"}, {"$set": {"thread_id": {"user": 1}}})
    app.checkpoints.update_one({"thread_id": "foreign"}, {"$set": {"checkpoint": {"v": 4}}})
    app.writes.update_one({"thread_id": "broken"}, {"$unset": {"channel": 1}})
    app.checkpoints.rename("checkpoints_aio")
    app.writes.rename("checkpoint_writes_aio")

    source = ingest(app.address)
    for name in ("old", "7"):
        assert [found["step"] for found in report(name)["checkpoints"]] == [-1, 0, 1] * 2
        assert (thread(name).keys["order_id"], thread(name).status) == ("ORD-7", "interrupted")
    assert thread("foreign").unreadable_count == 1
    assert source.error.startswith("Thread 'broken' and 1 more could not be archived.")


@on_mongodb
def test_a_store_that_encrypts_its_metadata_too_is_read_once_the_key_comes(
    archive, app, monkeypatch
):
    app.saver.serde = EncryptedSerializer.from_pycryptodome_aes(key=KEY.encode())
    app.start("nested", tags=["secret-tag"])
    monkeypatch.delenv("LANGGRAPH_AES_KEY", raising=False)
    ingest(app.address)
    assert (thread().status, thread().encrypted) == ("interrupted", True)
    assert "set LANGGRAPH_AES_KEY" in head()["flaw"]

    monkeypatch.setenv("LANGGRAPH_AES_KEY", KEY)
    assert derive_outdated() == 1
    assert [found["step"] for found in report()["checkpoints"]] == [-1, 0, 1] * 2
    assert (head()["values"]["tags"], thread().unreadable_count) == (["secret-tag"], 0)
    assert Review.objects.get(status="open").node == "confirm"
    assert ArchivedHistory(thread()).outline(thread().head).metadata["order_id"] == "ORD-7"
    assert b"secret-" not in archive_bytes()


@on_mongodb
def test_encrypted_keys_stay_out_of_the_clear_and_still_count_in_queues_and_erasure(
    archive, app, monkeypatch, configure
):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", KEY)
    app.saver.serde = EncryptedSerializer.from_pycryptodome_aes(key=KEY.encode())
    when = "keys.order_id == 'ORD-7' and keys.amount > 0"
    configure(queues={"big": QueueConfig(when=when, two_approvals_when="keys.order_id == 'ORD-7'")})
    ingest(app.address)
    change_source(actor=SHELL, source=Source.objects.get(), key_paths=["amount"])
    app.start("approval")
    ingest(app.address)

    assert b"ORD-7" not in archive_bytes()
    assert set(thread().keys.values()) == {MASK}
    review = Review.objects.get(status="open")
    assert (review.queue, takes_two_as_asked(ReviewContext(review))) == ("big", True)
    assert list(BusinessKey("order_id", "ORD-7").threads()) == [thread()]

    change_source(actor=SHELL, source=Source.objects.get(), index_encrypted=True)
    assert thread().keys["order_id"] == thread().tags.get(name="order_id").value == "ORD-7"
