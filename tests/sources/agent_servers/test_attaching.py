"""Attaching a server: its headers, and what a wrong address is told."""

import logging

import pytest
from django.core.management import CommandError, call_command

from tests.archive.reading import archive_bytes, ingest, open_reviews
from tests.support.agent_servers import on_both_guarded_servers
from tests.support.api import Api
from tests.support.gateway import Reply, gateway_to
from tests.support.reviews import signed_in
from tests.support.servers import free_port
from timetravel import conf
from timetravel.audit.events import SHELL
from timetravel.errors import Invalid, SourceError
from timetravel.models import Source
from timetravel.sources.actions import attach_configured, move_source
from timetravel.sources.agent_servers.connection import Server

KEY = "key-alice"
INFO = Reply(200, {"version": "1", "langgraph_py_version": "1"})


def empty_server(asked):
    return INFO if asked.path == "/info" else Reply(200, [])


@pytest.fixture
def stand_in():
    """Answers as an Agent Server with no thread, until it is given another rule."""
    with gateway_to() as gateway:
        gateway.rule = empty_server
        yield gateway


@on_both_guarded_servers
def test_a_key_comes_from_its_variable_and_is_kept_but_never_shown(
    archive, guarded_server, monkeypatch, caplog, capsys
):
    caplog.set_level(logging.DEBUG, "timetravel")
    url = guarded_server.emptied().url
    guarded_server.start("form")
    for name in ("LANGGRAPH_API_KEY", "LANGSMITH_API_KEY", "LANGCHAIN_API_KEY"):
        monkeypatch.setenv(name, KEY)
    with pytest.raises(CommandError, match=r"refused access \(401\). Give it a key"):
        call_command("ingest", url)
    monkeypatch.setenv("TOKEN", "Bearer stale")
    with pytest.raises(CommandError, match=r"does not accept the headers given \(authorization\)"):
        call_command("ingest", url, "--header-env", "Authorization=TOKEN")
    assert not Source.objects.exists()

    monkeypatch.setenv("TOKEN", f"Bearer {KEY}")
    call_command("ingest", url, "--header-env", "Authorization=TOKEN")
    monkeypatch.delenv("TOKEN")
    call_command("ingest", url)
    assert open_reviews() == ["Name?"]
    call_command("ingest", url, "--api-key-env", "LANGSMITH_API_KEY")
    assert Server.of(Source.objects.get()).headers == {"x-api-key": KEY}
    pages = signed_in("admin").get("/sources/").text + str(Api().get("sources/"))
    assert KEY not in pages + caplog.text + str(capsys.readouterr())
    assert KEY.encode() not in archive_bytes()
    assert ("Attach Aegra&#x27;s Postgres" in pages) == (guarded_server.kind == "aegra")


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (Reply(200, b"<html>", {"content-type": "text/html"}), "not as an Agent Server"),
        (Reply(200, {"name": "Shop"}), "not as an Agent Server"),
        (Reply(200, b"{"), "not as an Agent Server"),
        (Reply(404), "not as an Agent Server"),
        (Reply(403), r"refused access \(403\)"),
        (Reply(429), r"too many requests \(429\)"),
        (Reply(503), r"an error of its own \(503\)"),
        (Reply(422, {"detail": f"No such\nkey: {KEY}"}), r"\(422\): No such key: \*+$"),
    ],
)
def test_a_reply_that_will_not_do_is_told_in_one_line(db, stand_in, reply, said):
    stand_in.rule = lambda asked: reply
    with pytest.raises(SourceError, match=said):
        ingest(stand_in.url, headers={"x-api-key": KEY})


def test_an_address_that_leads_nowhere_is_told_in_one_line(db, stand_in):
    stand_in.rule = lambda asked: INFO
    for address, said in [
        (f"http://127.0.0.1:{free_port()}", "refused the connection"),
        (stand_in.url.replace("http:", "https:"), "did not agree on TLS"),
        (stand_in.url, "does not list threads as an Agent Server does"),
        ("http://127.0.0.1:port", "looks like http://127.0.0.1:2024"),
        ("http://", "looks like http://127.0.0.1:2024"),
        (f"{stand_in.url}/studio/?baseUrl={stand_in.url}", "give only its baseUrl"),
    ]:
        with pytest.raises((SourceError, Invalid), match=said):
            ingest(address)


def test_headers_reach_only_the_address_that_they_were_given_for(archive, stand_in):
    source = ingest(stand_in.url, headers={"Authorization": KEY})
    with gateway_to() as other:
        other.rule = empty_server
        stand_in.rule = lambda asked: Reply(307, headers={"location": f"{other.url}/info?t=1"})
        with pytest.raises(SourceError, match=f"redirects to {other.url}, and no redirect is"):
            ingest(stand_in.url)
        assert other.asked == []
        moved = move_source(actor=SHELL, source=source, address=other.url)
        assert other.asked and not any("authorization" in asked.headers for asked in other.asked)
        assert (moved.server_url, moved.server_headers) == (other.url, "")


def test_the_page_and_the_api_take_values_and_never_a_variables_name(
    archive, stand_in, monkeypatch
):
    monkeypatch.setenv("PRIVATE", "of the dashboard")
    admin, typed = signed_in("admin"), {"api_key": "PRIVATE", "headers": "X-Team: $PRIVATE"}
    tested = admin.post("/sources/add/", typed | {"address": stand_in.url, "action": "test"})
    assert "It shows 0 threads" in tested.text
    assert "PRIVATE" not in tested.text
    named = {"address": stand_in.url, "api_key_env": "PRIVATE"}
    assert admin.post("/sources/add/", typed | named).status_code == 302
    assert Server.of(Source.objects.get()).headers == {"x-api-key": "PRIVATE", "x-team": "$PRIVATE"}

    api = Api()
    assert api.post("sources/attach/", named)[0] == 400
    status, source = api.post("sources/attach/", {"address": stand_in.url, "headers": {"A": "b"}})
    assert (status, source["kind"], source["lossless"]) == (200, "agent_server", False)
    assert (stand_in.asked[-1].headers["a"], Source.objects.count()) == ("b", 1)
    assert "of the dashboard" not in str(stand_in.asked)


def test_a_table_names_a_server_and_its_variables(archive, stand_in, monkeypatch):
    table = conf.SourceConfig(server=stand_in.url, headers_env={"X-Team": "TEAM"})
    for value in ("first", "rotated"):
        monkeypatch.setenv("TEAM", value)
        attach_configured("agents", table)
        assert Server.of(Source.objects.get(name="agents")).headers == {"x-team": value}


def test_a_mistake_in_the_options_repeats_no_secret(db, stand_in, monkeypatch, tmp_path):
    monkeypatch.setenv("KEY", KEY)
    for arguments, said in [
        (
            ["ingest", stand_in.url, "--header-env", f"Authorization: Bearer {KEY}"],
            "and a variable",
        ),
        (["ingest", stand_in.url, "--api-key-env", KEY], "name a variable"),
        (["ingest", stand_in.url, "--api-key-env", "key_alice"], "is not set"),
        (["ingest", tmp_path / "a.sqlite", "--api-key-env", "KEY"], "Only an Agent Server"),
        (["serve", stand_in.url, f"{stand_in.url}/b", "--api-key-env", "KEY"], "exactly one"),
    ]:
        with pytest.raises(CommandError, match=said) as raised:
            call_command(*arguments)
        assert "alice" not in str(raised.value)
    assert stand_in.asked == []
