import json

import pytest

from timetravel.errors import Invalid
from timetravel.formats.diffs import diff_fields
from timetravel.formats.masks import Masks, restore, unsealed
from timetravel.formats.values import MASK, Typed, plain

CARD = r"\b\d{16}\b"
A, B = "4111111111111111", "5500000000000004"
masks = Masks(["customer.ssn", "cards.*.cvc", "*_iban"], [CARD, r"PIN (?P<secret>\d+)"], ["token"])


def secret(text):
    return Typed("pydantic.types", "SecretStr", text)


@pytest.mark.parametrize(
    "value",
    [
        {"api_key": "hunter2"},
        {"deep": [{"openaiApiKey": "hunter2"}]},
        {"credentials": {"user": "a", "pass": "hunter2"}},
        {"X-Auth-Token": b"hunter2"},
        {"vault": [secret("hunter2")]},
        Typed("app", "Login", {"password": "hunter2"}),
        {"order": {"Customer": Typed("app", "Person", {"ssn": "hunter2"})}},
        {"cards": [{"cvc": "hunter2"}]},
        {"cards": {"main": {"cvc": "hunter2"}}},
        {"payee_iban": "hunter2"},
        {"customer.ssn": "hunter2"},
        "postgresql://app:hunter2@db/x",
        "GET /v1?api_key=hunter2&x=1",
        "Client(password='say hunter2')",
        "Authorization: Bearer hunter2",
        "curl -H 'Authorization: Token hunter2' host",
        "HTTP_AUTHORIZATION=ApiKey hunter2",
        'Proxy-Authorization: Digest username="a", response="hunter2"',
        "Cookie: theme=dark; session=hunter2",
        {"proxy_authorization": "hunter2", "authorization_code": "hunter2"},
        {"payment_authorization_token": "hunter2"},
        "postgresql://app:12?hunter2@db/x",
        "Tool: pay\nArgs: {'api_key': 'hunter2'}",
        "use sk-proj-hunter2hunter2hunter2 today",
        json.dumps({"credentials": {"user": "}", "pass": "hunter2"}}),
        json.dumps(json.dumps({"password": "a hunter2"})),
        json.dumps({"customer": {"ssn": "hunter2"}}),
        b"password=hunter2",
        {"https://a:hunter2@one": 1, "https://a:hunter22@one": 2},
    ],
    ids=repr,
)
def test_a_secret_is_masked_wherever_it_stands_and_only_once(value):
    shown = masks.value(value)
    assert "hunter2" not in repr(shown)
    assert MASK in repr(shown)
    assert masks.value(shown) == shown


def test_ordinary_fields_stay_readable():
    value = {
        "usage": {"input_tokens": 5, "token_usage": {"total_tokens": 9}, "max_tokens": 3},
        "time_to_first_token": 0.2,
        "cost_per_token": 0.001,
        "token_count": 7,
        "token": "ETH",
        "secretary": "Ann",
        "authorization_status": "held",
        "authorization_id": "iauth_1",
        "priorAuthorization": {"drug": "insulin", "prior_authorization_number": "PA-2291"},
        "credentialing": "under way",
        "cookie_preferences": ["necessary"],
        "next_page_token": "page-2",
        "letter": "Prior authorization: PA-2291, see https://shop.example:8443?to=a@b.example",
        "has_password": True,
        "api_key": None,
        "password": "",
        "ssn": "not a customer's",
        "note": "Bad credentials: the user is locked. See task-0123456789-0123456789-01.",
    }
    assert masks.value(value) == value


def test_a_pattern_masks_text_numbers_and_keys():
    shown = masks.value({"say": f"Pay **{A}** with PIN 12.", "n": int(A), A: 1, int(B): 2})
    assert shown == {
        "say": f"Pay {MASK} with PIN {MASK}.",
        "n": MASK,
        f"{MASK} (3)": 1,
        f"{MASK} (4)": 2,
    }


def test_a_diff_says_that_a_masked_field_changed_without_showing_it():
    def state(card, word):
        note = f"please charge the card {card} {word} and then stop"
        return {"credentials": {"a": card}, "vault": secret(card), "all": [card], "note": note}

    changes = masks.value(diff_fields(state(A, "today"), state(B, "later")))
    assert A not in repr(changes)
    assert B not in repr(changes)
    credentials, vault, listed, note = (change.as_json() for change in changes)
    hidden = {"kind": "changed", "before": MASK, "after": MASK}
    assert [credentials, vault] == [hidden | {"name": "credentials"}, hidden | {"name": "vault"}]
    assert listed["parts"] == [hidden | {"name": "0"}]
    assert ("added", "later") in note["words"]
    assert note["behind_masks"]
    (note,) = masks.value(diff_fields(state(A, "today"), state(A, "later")))
    assert not note.behind_masks


def test_unsealing_shows_what_a_secret_type_holds():
    assert plain(unsealed({"vault": [secret("hunter2")]})) == {"vault": ["hunter2"]}


def payee(name, iban, **more):
    return {"name": name, "payee_iban": iban, **more}


@pytest.mark.parametrize(
    ("old", "new", "stored"),
    [
        ({"api_key": "k", "n": 1}, {"api_key": MASK, "n": 2}, {"api_key": "k", "n": 2}),
        ({"api_key": "k"}, {"api_key": "new"}, {"api_key": "new"}),
        ({"credentials": {"a": 1}}, {"credentials": MASK}, {"credentials": {"a": 1}}),
        (f"Pay 5 to {A}", f"Pay 6 to {MASK} now", f"Pay 6 to {A} now"),
        (f"from {A} to {B}", f"to {MASK} from {MASK}", f"to {B} from {A}"),
        (f"from {A} to {B}", f"only to {MASK}", f"only to {B}"),
        ([A, B], [MASK, MASK, "x"], [A, B, "x"]),
        (["x", A], [MASK, "z"], [A, "z"]),
        ({A: 1, B: 2}, {f"{MASK} (2)": 3}, {B: 3}),
        ({"card": "unknown"}, {"card": "*" * 12 + "4242"}, {"card": "*" * 12 + "4242"}),
        ("a " + "*" * 12, "b " + "*" * 12, "b " + "*" * 12),
        (
            [payee("a", "1"), payee("b", "2"), payee("c", "3")],
            [payee("c", MASK), payee("a", MASK)],
            [payee("c", "3"), payee("a", "1")],
        ),
        (
            [payee("a", "1", id=1), payee("b", "2", id=2)],
            [payee("z", MASK, id=2)],
            [payee("z", "2", id=2)],
        ),
        (
            [payee("a", "1", n=1), payee("b", "2", n=1)],
            [payee("a", MASK, n=1), payee("b", MASK, n=5)],
            [payee("a", "1", n=1), payee("b", "2", n=5)],
        ),
    ],
)
def test_an_edit_gets_back_what_its_masks_stand_for(old, new, stored):
    assert restore(new, old, masks) == stored


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"api_key": "k"}, {"copy": MASK}),
        ({"api_key": "k"}, {"api_key": MASK[1:]}),
        ({"api_key": "k"}, {"api_key": MASK + "x"}),
        ([A, B], [MASK]),
        ([A], [MASK, MASK]),
        (f"{A}, {B}", f"{MASK}."),
        (f"pay {A}", f"pay {MASK} and pay {MASK}"),
        ("api_key=hunter2", f"look={MASK}"),
        ([payee("a", "1"), payee("b", "2")], [payee("b", MASK, n=1), payee("a", MASK, n=1)]),
        ([payee("a", "1", id=1)], [payee("b", MASK, id=2)]),
    ],
)
def test_a_mask_that_cannot_be_told_is_refused(old, new):
    with pytest.raises(Invalid, match="cannot be told"):
        restore(new, old, masks)
