"""What a client reads, changes in one place and sends back, reaches the store with no mask."""

import pytest

from tests.accounts.masking import planted
from tests.accounts.sides import SPEC
from tests.support.api import Api
from timetravel.formats.values import MASK


@pytest.fixture
def paused(rules, reviews):
    reviews.load(SPEC)
    planted.start(reviews.app, "t-1")
    reviews.sync()
    return reviews


def stored(reviews):
    return reviews.app.state(planted.vault).values


@pytest.mark.slow
def test_editing_beside_masks_keeps_every_secret(paused):
    api, before = Api(), stored(paused)
    edits = api.get(f"threads/{paused.thread().pk}/state/")[1]["values"]
    del edits["messages"]
    edits["customer"]["name"] = "Anne"
    edits["payees"].reverse()
    edits["memo"] = edits["memo"].replace("lamp", "desk")
    body = {"answer": True, "edits": edits}
    assert api.post(f"reviews/{paused.waiting()[0].pk}/decision/", body)[0] == 202
    paused.drain()
    assert stored(paused) == before | {
        "customer": {"name": "Anne", "ssn": "HUSHssn2"},
        "payees": before["payees"][::-1],
        "memo": "Please charge the card HUSHCARD-4 for the desk tomorrow",
        "outcome": "Ann paid 5 with HUSHCARD-7",
    }


def test_a_mask_that_stands_for_nothing_is_refused_and_nothing_is_written(paused):
    rows, body = paused.app.rows(), {"answer": True}
    body["edits"] = {"payees": [{"name": "water", "secret": MASK}]}
    status, reply = Api().post(f"reviews/{paused.waiting()[0].pk}/decision/", body)
    assert (status, "payees[0].secret holds a mask" in reply["detail"]) == (400, True)
    paused.drain()
    assert paused.app.rows() == rows
