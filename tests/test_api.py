import json

import pytest

from tests.support.api import Api
from tests.support.archives import on_both_archives
from timetravel.accounts.tokens import revoke_tokens
from timetravel.audit.events import SHELL
from timetravel.models import Token


@on_both_archives
def test_the_whole_job_can_be_done_over_the_api(reviews):
    reviews.pause("approval", "orders/7 ?#", risk_score=0.91)
    api = Api()
    (thread,) = api.get("threads/", thread_id="orders/7 ?#", status="interrupted")[1]["results"]
    base = f"threads/{thread['id']}"
    assert api.get(f"{base}/")[1] == thread
    points = api.get(f"{base}/checkpoints/")[1]["results"]
    assert [(p["step"], p["source"], p["next"]) for p in points] == [
        (-1, "input", ["__start__"]),
        (0, "loop", ["prepare"]),
        (1, "loop", ["confirm"]),
    ]
    state = api.get(f"{base}/state/")[1]
    assert (state["checkpoint_id"], state["values"]["amount"]) == (thread["head"], "250.00")
    assert state["types"] == {"/amount": "decimal.Decimal"}
    assert "sk-planted-secret" not in json.dumps([thread, state])
    assert sorted(api.get(f"{base}/diff/")[1]["changed_fields"]) == ["attempts", "log"]

    (review,) = api.get("reviews/", status="open", thread_id="orders/7 ?#")[1]["results"]
    assert review["value"] == {"question": "Send this transfer?", "amount": "250.00"}
    assert api.get(f"reviews/{review['id']}/")[1] == review | {
        "cautions": [],
        "first_approval": None,
    }
    body = {"answer": True, "edits": {"risk_score": 0.2}}
    preview = api.post(f"reviews/{review['id']}/preview/", body)[1]["run"]["id"]
    reviews.drain()
    assert api.get(f"runs/{preview}/")[1]["result"]["rehearsal"]["edited"] == {"risk_score": 0.2}
    status, accepted = api.post(f"reviews/{review['id']}/decision/", body | {"reason": "checked"})
    reviews.drain()
    run = api.get(f"runs/{accepted['run']['id']}/")[1]
    assert (status, run["status"], run["error"]) == (202, "succeeded", None)

    assert api.get("runs/", status="succeeded")[1]["results"] == [run]
    changes = api.get(f"{base}/diff/", base_id=thread["head"])[1]["changes"]
    assert {"name": "risk_score", "kind": "changed", "before": 0.91, "after": 0.2} in changes
    (entry,) = api.get("audit/", event="review.decided")[1]["results"]
    assert (entry["details"]["actor"], entry["details"]["answer"]) == ("a admin", True)
    assert api.get("sources/")[1]["results"][0]["threads"] == 1
    assert api.get("graphs/")[1]["results"][0]["state"] == "ready"
    assert api.post(f"runs/{run['id']}/cancel/", {})[0] == 409


def test_lists_are_paged_without_gaps(reviews):
    for number in range(5):
        reviews.app.start("approval", f"t-{number}")
    reviews.sync()
    api = Api("viewer")
    for path, order in (("threads/", reversed), ("reviews/", list)):
        page, found = api.get(path, limit=2)[1], []
        while page["next"]:
            found += page["results"]
            page = api.client.get(page["next"]).json()
        assert [row["thread_id"] for row in found + page["results"]] == [
            f"t-{n}" for n in order(range(5))
        ]


@pytest.mark.parametrize(
    ("body", "status", "detail"),
    [
        ({"answer": True, "edit": {"amount": "1"}}, 400, "'edit' is not a key"),
        ({"answer": True, "edits": []}, 400, "edits: Expected a dictionary"),
        ({"answer": True, "edits": {"attempts": "2"}}, 400, "attempts must be int"),
        ({"answer": True, "checkpoint_id": "another"}, 409, "edited while you were reviewing"),
        ('{"answer": 1, "edits": {"amount": 12345678901234567.89}}', 400, "more digits than"),
        ('{"answer": 1, "edits": {"amount": null}}', 400, "null is not allowed"),
        ([], 400, "must be a JSON object"),
        ("null", 400, "must be a JSON object"),
        ('{"answer": true, "answer": false}', 400, "same key twice"),
        ('{"answer": NaN}', 400, "answer: Value must be valid JSON"),
        ("{'answer': 1}", 400, "not valid JSON"),
        (b"\xff\x00\xfe", 400, "not valid JSON"),
        pytest.param("[" * 100_000, 400, "nested too deeply", id="deep"),
        pytest.param(" " * (17 * 2**20), 413, "limit of 16 MiB", id="large"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(reviews, body, status, detail):
    review = reviews.pause("approval")
    found, reply = Api().post(f"reviews/{review.pk}/decision/", body)
    assert (found, reviews.waiting()) == (status, [review])
    assert detail in reply["detail"]


@on_both_archives
def test_bad_filters_and_unknown_ids_are_not_server_errors(reviews):
    thread, api = reviews.pause("approval").thread, Api()
    assert api.get("threads/", status="stuck")[0] == 400
    assert api.get("threads/", since="yesterday")[0] == 400
    assert api.get("threads/", q="100%_'")[1]["results"] == []
    assert api.get("reviews/", status="new")[0] == 400
    assert api.get(f"threads/{thread.pk}/state/", checkpoint_id="nope")[0] == 404
    assert api.get(f"threads/{10**30}/")[0] == api.get("runs/99/")[0] == 404
    assert api.client.get("/api/v1/nothing/").json() == {
        "detail": "There is nothing at this address."
    }


def test_a_token_is_kept_only_as_a_hash_and_stops_working_when_revoked(archive):
    api = Api("viewer")
    assert api.token not in repr(list(Token.objects.values()))
    assert api.get("threads/") == (200, {"results": [], "next": None})
    revoke_tokens(actor=SHELL, name="a viewer")
    assert api.get("threads/")[0] == 401


def test_each_operation_has_a_description_of_its_own(archive):
    told = [found.get("description") for path in Api().paths.values() for found in path.values()]
    assert all(told)
    assert len(set(told)) == len(told)
