"""Secrets whose name stands beside them: name/value objects, header pairs and options."""

import json

import pytest

from tests.accounts.masking.test_deriving import derived, do_chores, found
from tests.threads.logs.lines import jsonl, load
from timetravel.archive import mask_versions
from timetravel.errors import Invalid
from timetravel.formats import masks as masks_module
from timetravel.formats import secrets
from timetravel.formats.diffs import diff_fields
from timetravel.formats.masks import Masks, Revealed, restore
from timetravel.formats.portable import masked_tree
from timetravel.formats.values import MASK, Typed
from timetravel.models import LogLine

masks = Masks()
LABELLED = [
    [{"name": "API_KEY", "value": "hunter2"}],
    {"value": "hunter2", "key": "password"},
    {"Name": "/prod/db/password", "Type": "SecureString", "Value": "hunter2"},
    {"ParameterKey": "DbPassword", "ParameterValue": "hunter2"},
    {"label": "Admin password", "value": "hunter2"},
    [["Accept", "*/*"], ["Authorization", "Bearer hunter2"]],
    [["Authorization", "Basic hunter2"]],
    [("X-Api-Key", "hunter2")],
    [["Cookie", "sid=hunter2"]],
    ["--password", "hunter2"],
    ["psql", "-v", "--api-key", "say hunter2", "--quiet"],
    ["psql", "--password=hunter2"],
    ["curl", "-u", "ann:hunter2", "https://example.com"],
    ["curl", "-b", "sid=hunter2", "https://example.com"],
    ["<login><user>ann</user><password>hunter2</password></login>"],
    ["password", "hunter2"],
    ["Content-Type", "x", "Authorization", "Basic hunter2"],
    ["Host", "localhost", "X-Api-Key", "hunter2", "Accept", "*/*"],
    ["Authorization", "Basic hunter2", "Cookie", "sid=hunter2"],
    [":method", "GET", "cookie", "hunter2"],
    {"selector": "#password", "value": "hunter2"},
    {"text": "hunter2", "selector": "form input[name='api_token']"},
    {"locator": "//input[@type='password']", "text": "hunter2"},
    {"element": "API key field", "ref": "e5", "text": "hunter2"},
    {"selector": "#token-input", "value": "hunter2"},
    {"field": "password", "text": "hunter2"},
    ["aws configure set aws_secret_access_key hunter2"],
    ["aws", "configure", "set", "aws_secret_access_key", "hunter2", "--profile", "prod"],
    ["aws", "configure", "set", "--profile", "prod", "aws_session_token", "hunter2"],
]


@pytest.mark.parametrize("value", LABELLED, ids=str)
def test_a_labelled_secret_is_masked_as_a_value_and_in_text(value):
    texts = [json.dumps(value), json.dumps(value, indent=2), repr(value)]
    for form in (value, *texts, json.dumps(texts[0]), json.dumps(texts[1])):
        shown = masks.value(form)
        assert "hunter2" not in repr(shown), form
        assert MASK in repr(shown)
        assert masks.value(shown) == shown
    assert "hunter2" not in repr(masked_tree(json.loads(texts[0]), masks))


@pytest.mark.parametrize(
    "value",
    [
        [(b"authorization", b"hunter2")],
        repr([(b"authorization", b"hunter2")]),
        Typed("app", "Header", {"name": "X-Auth-Token", "value": "hunter2"}),
        "Header(name='X-Auth-Token', value='hunter2')",
        {"name": "sid", "value": "hunter2", "httpOnly": True},
        {"name": "Authorization", "values": ["hunter2"]},
        {"env.name": "API_KEY", "env.value": "hunter2"},
        "env:\n  - name: DB_PASSWORD\n    value: hunter2\n",
        "mysql --password hunter2 shop",
        "login --no-password --token hunter2",
        "mysql -v --password 'say hunter2' shop",
        "curl --user ann:hunter2 https://example.com",
        "curl -b 'theme=dark; sid=hunter2' https://example.com",
        '<wsse:Password Type="#PasswordText">hunter2</wsse:Password>',
        "<ApiKey><![CDATA[<hunter2>]]></ApiKey>",
        "rawHeaders: [\n  'Host',\n  'shop',\n  'X-Api-Key',\n  'hunter2',\n  ... 8 more items",
        repr([b"host", b"shop", b"x-api-key", b"hunter2"]),
        json.dumps(["sent", "['password', 'hunter2']", "twice"]),
        "fill(selector='#password', value='hunter2')",
        "aws configure --profile prod set default.aws_secret_access_key 'say hunter2'",
        "npm config set //registry.example.com/:_authToken hunter2",
    ],
    ids=str,
)
def test_other_spellings_of_a_label(value):
    assert "hunter2" not in repr(masks.value(value))


@pytest.mark.parametrize(
    "value",
    [
        {"name": "max_tokens", "value": "4096"},
        {"name": "The Secret Garden", "value": "hardback"},
        {"name": "API_KEY", "value": ""},
        {"name": "API_KEY", "valueFrom": "vault"},
        [["cookie", 2], ["token", 0.93]],
        ["user", "I forgot my password"],
        ["password", "email", "phone"],
        ["password", "email"],
        ["password", "confirmPassword"],
        ["access_token", "refresh_token"],
        ["password", "shoe_size", "token", "colour"],
        ["host", "port", "password", "sslmode"],
        ["Accept", "Content-Type", "Authorization", "X-Request-Id"],
        ["authorization", "capture", "refund", "void"],
        ["cookie", "ice cream", "milk", "jam"],
        {"selector": "#email", "value": "ann@example.com"},
        {"selector": "#cookie-banner", "text": "Accept"},
        {"key": "forgot_password", "text": "Forgot it?"},
        "aws configure set region eu-west-1; aws configure get aws_secret_access_key --profile a",
        "please set password rules first",
        ["login", "--password-stdin", "registry"],
        ["psql", "--password", "--quiet"],
        "docker run -u 1000:1000 --token-file /run/token image",
        "gunicorn -b 0.0.0.0:8000 shop:app",
        "<p>Send <token> and <password> <b>now</b></p><max_tokens>9</max_tokens><secret></secret>",
        "a well-kept secret -- and a one-time-password reset",
    ],
    ids=str,
)
def test_what_only_resembles_one_stays_readable(value):
    for form in (value, json.dumps(value), repr(value)):
        assert masks.value(form) == form


def test_configured_paths_follow_labels_too():
    own = Masks(fields=["answers.cvc"], readable=["token"])
    answers = [{"name": "cvc", "value": 123}, ["token", "ETH"]]
    assert own.value({"answers": answers}) == {
        "answers": [{"name": "cvc", "value": MASK}, ["token", "ETH"]]
    }


@pytest.mark.parametrize("value", LABELLED, ids=str)
def test_a_labelled_secret_that_changed_is_masked_on_both_sides(value):
    old, new = (json.loads(json.dumps(value).replace("hunter2", f"hunter{n}")) for n in (2, 3))
    changes = diff_fields({"data": old}, {"data": new})
    assert "hunter" not in repr(masks.value(changes))
    assert masks.value(changes)[0].parts
    assert "hunter3" in repr(Revealed().value(changes))


def test_an_option_that_is_added_or_removed_is_masked_in_the_difference():
    short, long = {"argv": ["psql"]}, {"argv": ["psql", "--password", "hunter2"]}
    assert "hunter2" not in repr(masks.value(diff_fields(short, long) + diff_fields(long, short)))


def test_an_edit_gets_each_labelled_secret_back_wherever_it_moved():
    old = {
        "headers": [["Cookie", "one"], ["X-Api-Key", "two"], ["Accept", "text/html"]],
        "env": [{"name": "API_KEY", "value": "three"}, {"name": "DSN", "value": "four"}],
        "argv": ["psql", "--password", "five", "--token", "six"],
    }
    shown = masks.value(old)
    assert restore(shown, old, masks) == old
    edited = {name: shown[name][::-1] for name in ("headers", "env")}
    edited["argv"] = ["psql", "-v", "--token", MASK, "--password", MASK]
    assert restore(edited, old, masks) == {
        "headers": old["headers"][::-1],
        "env": old["env"][::-1],
        "argv": ["psql", "-v", "--token", "six", "--password", "five"],
    }


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"name": "API_KEY", "value": "hunter2"}, {"name": "GREETING", "value": MASK}),
        ([["Cookie", "hunter2"]], [["Accept", MASK]]),
        (["psql", "--password", "hunter2"], ["psql", "--title", MASK]),
        ("psql --password hunter2", f"psql --title {MASK}"),
        (["Host", "shop", "Cookie", "hunter2"], ["Host", "shop", "Accept", MASK]),
        (["Host", "shop", "token", "hunter2"], ["Guest", "shop", "token", MASK]),
        ({"selector": "#password", "text": "hunter2"}, {"selector": "#search", "text": MASK}),
        ("aws configure set api_key hunter2", f"aws configure set region {MASK}"),
    ],
)
def test_an_edit_cannot_bring_a_secret_into_view_by_changing_its_label(old, new):
    with pytest.raises(Invalid, match="holds a mask"):
        restore({"data": new}, {"data": old}, masks)


def test_a_log_line_loses_its_labelled_secrets_before_it_is_stored(db):
    fields = {f"field{at}": value for at, value in enumerate(LABELLED)}
    load(jsonl({"thread_id": "t", "message": "ran mysql --password hunter2", **fields}))
    line = LogLine.objects.get()
    assert "hunter2" not in repr([line.message, line.fields])
    assert line.fields["field5"] == [["Accept", "*/*"], ["Authorization", MASK]]


def test_what_an_earlier_release_indexed_is_masked_again(rules, plant, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(masks_module, "labels_in", lambda value: [])
        earlier.setattr(secrets, "VERSION", 1)
        mask_versions._stamp.cache_clear()
        plant()
        assert found("HUSHenvlater") == ["failed", "paused"]
    mask_versions._stamp.cache_clear()
    assert found("HUSHenvlater") == []
    do_chores()
    assert "HUSH" not in derived()
    assert found("my card is") == found("was declined on") == ["failed", "paused"]


def test_an_edit_gets_back_what_a_flat_list_a_selector_or_a_setting_hid():
    old = {
        "raw": ["Host", "shop", "Authorization", "Basic one", "Cookie", "sid=two"],
        "steps": [{"selector": "#password", "value": "three"}, {"field": "token", "text": "four"}],
        "line": "aws configure set aws_secret_access_key five",
        "argv": ["aws", "configure", "set", "aws_session_token", "six"],
    }
    shown = masks.value(old)
    assert repr(shown).count(MASK) == 6
    assert restore(shown, old, masks) == old
    edited = {
        "raw": ["Cookie", MASK, "Authorization", MASK],
        "steps": shown["steps"][::-1],
        "line": f"{shown['line']} --profile prod",
        "argv": ["sudo", *shown["argv"]],
    }
    assert restore(edited, old, masks) == {
        "raw": ["Cookie", "sid=two", "Authorization", "Basic one"],
        "steps": old["steps"][::-1],
        "line": f"{old['line']} --profile prod",
        "argv": ["sudo", *old["argv"]],
    }
