"""No edit lets one person get a payment past `two_approvals_when`."""

import copy
import re
from decimal import Decimal

import pytest
from django.test import Client

from tests.accounts.people import client_of, entries, person
from tests.runs.live_actions import payments
from tests.runs.live_actions.test_adopting import fork
from tests.support.apps import REPOSITORY
from tests.support.archives import on_both_archives
from tests.support.pages import compact, hidden_inputs
from timetravel.accounts.permissions import actor_for
from timetravel.accounts.tokens import actor_for_token, create_token
from timetravel.accounts.users import find_user, set_roles
from timetravel.audit.events import SHELL
from timetravel.conditions import reads_any
from timetravel.conf import ExperimentsConfig, QueueConfig
from timetravel.errors import Conflict, Forbidden
from timetravel.reviews.actions import choose_graph, decide
from timetravel.reviews.context import ReviewContext
from timetravel.reviews.policies import takes_two_as_asked
from timetravel.reviews.validation import Proposal
from timetravel.runner.protocol.specs import spec_from_target
from timetravel.runs.live_actions.recovery import recover

SPEC = spec_from_target("tests.runs.live_actions.payments:graph", REPOSITORY)
LARGE = {"amount": "9000"}
BY_STATE = {"nodes": ["approve"], "two_approvals_when": "state.amount > 500"}
BY_PAYLOAD = {"nodes": ["approve"], "two_approvals_when": "payload.amount > 500"}
BY_QUEUE = {"nodes": ["approve"], "when": "state.amount > 500", "two_approvals_when": "true"}
BY_QUESTION = {"when": "payload.amount > 500", "two_approvals_when": "true"}
any_policy = pytest.mark.parametrize(
    "policy",
    [BY_STATE, BY_PAYLOAD, BY_QUEUE, BY_QUESTION],
    ids=["state", "payload", "queue", "question"],
)


class Office:
    def __init__(self, live, configure):
        self.live, self.configure = live, configure
        self.ann, self.bo = (
            actor_for(person(name, "reviewer", "operator")) for name in ("ann", "bo")
        )

    def start(self, amount, policy=BY_STATE, **options):
        live = self.live
        self.configure(queues={"big": QueueConfig(**policy)})
        live.graph = copy.copy(payments.graph)
        live.graph.checkpointer = live.saver
        live.reviews.load(SPEC)
        live.invoke({"amount": Decimal(amount), "risk_score": 0.1}, **options)

    def decide(self, actor, **proposal):
        """Whether the decision was carried out. It answers yes unless it only saves."""
        proposal = ({} if "action" in proposal else {"answer": True}) | proposal
        run = decide(
            actor=actor, review=self.live.reviews.waiting()[0], proposal=Proposal(**proposal)
        )
        return self._done(run)

    def act(self, actor, *arguments, **options):
        return self._done(self.live.ask(*arguments, actor=actor, **options))

    def give(self, actor, results):
        thread = self.live.thread
        run = recover(actor=actor, thread=thread, action="result", results=results, reason="known")
        return self._done(run)

    def _done(self, run):
        if run and (ended := self.live.finish(run)).status != "succeeded":
            raise AssertionError(ended.error)
        return run is not None

    @property
    def amount(self):
        return int(self.live.state.values["amount"])


@pytest.fixture
def office(live, configure):
    return Office(live, configure)


@any_policy
@pytest.mark.slow
def test_a_review_that_needed_two_still_does_after_a_saved_edit(office, policy):
    office.start(9000, policy)
    assert office.decide(office.ann, action="save", edits={"amount": "10"})
    assert takes_two_as_asked(ReviewContext(office.live.reviews.waiting()[0]))
    assert [office.decide(by) for by in (office.ann, office.bo)] == [False, True]


def test_so_does_one_that_needed_two_only_between_two_edits(office):
    office.start(10)
    for amount in ("9000", "20"):
        assert office.decide(office.ann, action="save", edits={"amount": amount})
    assert not office.decide(office.ann)


@any_policy
def test_raising_the_amount_at_a_later_question_takes_two(office, policy):
    office.start(10, policy)
    assert office.decide(office.ann)
    assert not office.decide(office.ann, edits=LARGE)
    with pytest.raises(Conflict, match="somebody else"):
        office.decide(office.ann, edits=LARGE)
    assert office.live.app.payments() == []
    assert office.decide(office.bo, edits=LARGE)
    assert office.live.app.payments() == ["Decimal('9000')"]


@pytest.mark.slow
def test_so_does_only_saving_it_there_since_the_application_may_answer(office):
    office.start(10)
    office.decide(office.ann)
    assert not office.decide(office.ann, action="save", edits=LARGE)
    assert office.amount == 10
    review, bo = office.live.reviews.waiting()[0], client_of(find_user("bo"))
    page = bo.get(review.get_absolute_url())
    assert "to save these edits" in compact(page)
    form = hidden_inputs(page)
    assert bo.post(review.get_absolute_url(), form | {"action": "second"}).status_code == 302
    office.live.reviews.drain()
    assert (office.amount, office.live.state.next) == (9000, ("address",))


@pytest.mark.slow
def test_after_two_have_approved_one_cannot_change_anything_else_about_it(office):
    office.start(9000)
    office.decide(office.ann), office.decide(office.bo)
    assert not office.decide(office.ann, edits={"note": "pay my cousin"})
    assert not office.act(office.ann, "edit", edits={"note": "pay my cousin"})
    assert office.decide(office.ann)
    assert office.act(office.ann, "edit", edits={"note": "it is all over"})


@pytest.mark.slow
def test_edits_that_stay_under_the_threshold_take_one(office):
    office.start(10)
    assert office.decide(office.ann, edits={"amount": "20"})
    assert office.act(office.ann, "edit", edits={"amount": "30"})
    assert office.decide(office.ann, edits={"amount": "500", "note": "fine"})
    assert office.live.app.payments() == ["Decimal('500')"]


def test_an_amount_that_cannot_be_compared_does_not_slip_past_the_queue(office, live):
    office.start(10, BY_QUEUE)
    live.invoke({"amount": "9,000"})
    assert (live.reviews.waiting()[0].queue, office.decide(office.ann)) == ("", False)


def test_choosing_another_graph_does_not_lift_the_threshold(office, live):
    office.start(9000, BY_STATE | {"graphs": [SPEC.name]})
    live.reviews.load(
        SPEC, spec_from_target("twin=tests.runs.live_actions.payments:graph", REPOSITORY)
    )
    choose_graph(actor=office.ann, thread=live.thread, name="twin")
    assert [office.decide(by) for by in (office.ann, office.bo)] == [False, True]
    assert not office.decide(office.ann, edits={"amount": "9001"})


def test_only_the_queues_reviewers_can_be_the_two(office):
    office.start(10, BY_STATE | {"reviewers": ["ann"]})
    office.decide(office.ann)
    with pytest.raises(Forbidden, match="only the reviewers of big"):
        office.decide(office.bo, edits=LARGE)
    with pytest.raises(Forbidden, match="only the reviewers of big"):
        office.act(office.bo, "edit", edits=LARGE)


def test_tokens_with_no_person_behind_them_are_one_approver(office):
    office.start(9000)
    one, other = (
        actor_for_token(create_token(actor=SHELL, name=name, role="reviewer")) for name in "ab"
    )
    assert not office.decide(one)
    with pytest.raises(Conflict, match="somebody else"):
        office.decide(other)
    assert office.decide(office.ann)


@on_both_archives
@pytest.mark.slow
def test_a_live_edit_takes_two_people_who_ask_for_the_same(office):
    office.start(10)
    office.decide(office.ann)
    assert not office.act(office.ann, "edit", edits=LARGE)
    with pytest.raises(Conflict, match="somebody else"):
        office.act(office.ann, "edit", edits=LARGE)
    assert not office.act(office.bo, "edit", edits={"amount": "8000"})
    assert office.amount == 10
    assert office.act(office.ann, "edit", edits={"amount": "8000"})
    assert office.amount == 8000
    assert entries("thread.edited")[0]["first_approved_by"] == "bo"
    assert entries("review.approval_voided")[0]["approved_by"] == "ann"


def test_a_first_approval_lapses_when_the_thread_or_its_approvers_role_changes(office):
    office.start(10)
    assert not office.act(office.ann, "edit", edits=LARGE)
    office.decide(office.ann)
    assert not office.act(office.bo, "edit", edits=LARGE)
    set_roles(actor=SHELL, name="bo", roles=["reviewer"])
    assert not office.act(office.ann, "edit", edits=LARGE)


@any_policy
def test_a_rollback_with_an_edit_past_the_approval_takes_two(office, policy):
    office.start(10, policy)
    office.decide(office.ann), office.decide(office.ann)
    paying = office.live.before("send")
    assert not office.act(office.ann, "rollback", paying, edits=LARGE)
    assert office.act(office.bo, "rollback", paying, edits=LARGE)


def test_a_rollback_takes_two_to_lower_a_waiting_amount_and_one_to_ask_again(office):
    office.start(9000)
    asking = office.live.before("approve")
    assert not office.act(office.ann, "rollback", asking, edits={"amount": "10"})
    assert office.act(office.ann, "rollback", office.live.before("quote"))


def test_a_rollback_that_brings_a_large_amount_back_past_the_approval_takes_two(office):
    office.start(9000)
    office.decide(office.ann), office.decide(office.bo)
    assert office.decide(office.ann, action="save", edits={"amount": "10"})
    assert not office.act(office.ann, "rollback", office.live.before("address"))


def test_adopting_a_result_that_is_above_the_threshold_takes_two(office, live, configure):
    configure(
        queues={"big": QueueConfig(two_approvals_when="state.note == 'large'")},
        experiments=ExperimentsConfig(safe_nodes=["*"]),
    )
    live.start("journal", {"log": [], "note": "small"})
    experiment = fork(live, "two", edits={"note": "large"})
    assert not office.act(office.ann, "adopt", experiment=experiment)
    assert approve_on_the_page(live, "bo").status_code == 302
    assert live.state.values["note"] == "large"


@pytest.mark.parametrize(
    ("amount", "said", "takes_two"),
    [
        (10, {"result": {"amount": "20"}}, False),
        (10, {"result": LARGE}, True),
        (9000, {"result": {}}, False),
        (9000, {"result": {}, "goto": "send"}, True),
    ],
)
def test_a_result_by_hand_where_no_review_waits(office, live, amount, said, takes_two):
    (live.app.folder / "no-quote").touch()
    office.start(amount, fail=True)
    assert office.give(office.ann, {"quote": said}) != takes_two
    assert live.app.payments() == []
    if takes_two:
        assert approve_on_the_page(live, "bo").status_code == 302
        assert entries("thread.result_given")[0]["first_approved_by"] == "ann"


@pytest.mark.slow
def test_a_result_by_hand_after_a_later_question_takes_two_to_raise_the_amount(office, live):
    office.start(10)
    office.decide(office.ann)
    (live.app.folder / "fail").touch()
    with pytest.raises(AssertionError, match="the bank is down"):
        office.decide(office.ann)
    raised = {"send": {"result": LARGE}}
    assert [office.give(by, raised) for by in (office.ann, office.bo)] == [False, True]


def approval_form(client, thread):
    url = f"/threads/{thread.pk}/operate/approval/"
    return url, dict(
        re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', compact(client.get(url)))
    )


def approve_on_the_page(live, name):
    client = client_of(find_user(name))
    url, form = approval_form(client, live.thread)
    reply = client.post(url, form | {"verdict": "approve", "reason": "agreed"})
    live.reviews.drain()
    return reply


def test_a_stale_approval_page_approves_nothing_and_voids_nothing(office, live):
    office.start(10)
    office.act(office.ann, "edit", edits={"amount": "600"})
    bo = client_of(find_user("bo"))
    assert "waits for a second operator" in bo.get(live.thread.get_absolute_url()).text
    url, stale = approval_form(bo, live.thread)
    office.act(office.ann, "edit", edits=LARGE)
    assert bo.post(url, stale | {"verdict": "approve", "reason": "agreed"}).status_code == 409
    bo.post(url, stale | {"verdict": "decline"})
    assert (office.amount, "9000" in bo.get(url).text) == (10, True)
    bo.post(url, approval_form(bo, live.thread)[1] | {"verdict": "decline"})
    assert "No action waits" in bo.get(url).text


def test_the_api_says_that_it_takes_two_and_has_no_run_until_then(office, live):
    office.start(10)
    boss, url = actor_for(person("boss", "admin")), f"/api/v1/threads/{live.thread.pk}/"
    one, other = (
        Client(headers={"Authorization": f"Bearer {token}", "Idempotency-Key": "once"})
        for token in (create_token(actor=by, name="t", role="operator") for by in (SHELL, boss))
    )
    body = {"action": "edit", "edits": LARGE}
    assert one.post(f"{url}operate/preview/", body, "application/json").json()["two_approvals"]
    runs = [
        client.post(f"{url}operate/", body | {"reason": "agreed"}, "application/json").json()["run"]
        for client in (one, one, other)
    ]
    assert list(map(bool, runs)) == [False, False, True]
    assert one.get(f"{url}operations/").json()["results"][0]["first_approved_by"] == "t"


@pytest.mark.parametrize(
    ("condition", "reads"),
    [
        ("state.amount > 5", True),
        ("state['amount'].total > 5", True),
        ("args.amount > state.limits[state.amount]", True),
        ("'urgent' in state", True),
        ("state[keys.field] > 5", True),
        ("state", True),
        ("state.order.amount > 5 or payload.amount > 5", False),
    ],
)
def test_a_condition_is_known_to_read_a_field_or_assumed_to(condition, reads):
    assert reads_any(condition, ["amount"]) == reads
