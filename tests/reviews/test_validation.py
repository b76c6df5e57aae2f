import pytest

from tests.corpus import graphs as zoo
from tests.support import bank
from tests.support.apps import REPOSITORY
from tests.support.reviews import REVIEWER, SPECS
from timetravel.audit.events import SHELL
from timetravel.errors import Invalid
from timetravel.models import AuditEntry, Decision, Run
from timetravel.reviews.actions import choose_graph
from timetravel.reviews.context import ReviewContext
from timetravel.reviews.validation import schema_problem
from timetravel.runner.protocol.specs import spec_from_target
from timetravel.sources.actions import change_source


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("graph", "proposal", "message"),
    [
        ("transfer", {"edits": {"risk_scor": 0.1}}, "Did you mean risk_score"),
        ("transfer", {"edits": {"risk_score": "0.1"}}, "risk_score must be float"),
        ("transfer", {"edits": {"risk_score": True}}, "risk_score must be float"),
        ("transfer", {"edits": {"risk_score": float("nan")}}, "not finite"),
        ("transfer", {"edits": {"attempts": 2**64}}, "more than 64 bits"),
        ("transfer", {"edits": {"speed": "warp"}}, "'warp' is not one of"),
        ("transfer", {"edits": {"tags": ["a", 1]}}, "at 1, 1 is not of type 'string'"),
        ("transfer", {"edits": {"note": "\ud800"}}, "not valid Unicode"),
        ("transfer", {"edits": {"branch:to:notify": None}}, "no field named"),
        ("transfer", {"argument_edits": {"note": "x"}}, "no field named"),
        ("transfer", {"answer": None}, "A breakpoint takes no answer"),
        ("transfer", {"action": "save", "edits": {"risk_score": 0.1}}, "nothing to save"),
        ("transfer", {"action": "reject", "edits": {"note": "x"}}, "takes no edits"),
        ("transfer", {"action": "approve"}, "resume, save or reject"),
        ("approval", {}, "needs an answer"),
        ("approval", {"action": "reject"}, "Only a breakpoint"),
        ("approval", {"answer": nested(101)}, "more than 100 levels"),
    ],
)
def test_an_invalid_decision_names_its_cause_and_records_nothing(reviews, graph, proposal, message):
    review, entries = reviews.pause(graph), AuditEntry.objects.count()
    with pytest.raises(Invalid, match=message):
        reviews.decide(review, **proposal)
    assert (Decision.objects.count(), Run.objects.count()) == (0, 0)
    assert (AuditEntry.objects.count(), reviews.waiting()) == (entries, [review])


def test_a_stored_schema_cannot_make_the_server_fetch_anything(tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "integer"}')
    assert schema_problem({"$ref": (tmp_path / "schema.json").as_uri()}, "text") == ""
    assert "not of type" in schema_problem(
        {"$ref": "#/$defs/n", "$defs": {"n": {"type": "integer"}}}, "a"
    )


@pytest.mark.parametrize(
    ("graph", "labels", "malformed"),
    [
        ("hitl_agent", ["Approve all", "Reject all"], {"decisions": [{"type": "approve"}]}),
        ("hitl_per_call", ["Approve", "Reject"], True),
        ("agent_inbox", ["Accept", "Ignore"], {"type": "accept"}),
    ],
)
def test_known_producers_get_their_own_choices_and_no_malformed_answer(
    reviews, graph, labels, malformed
):
    reviews.load(spec_from_target(f"tests.corpus.graphs:{graph}", REPOSITORY))
    reviews.app.invoke(getattr(zoo, graph), "t-1", {"messages": [("user", "Refund")], "topic": "x"})
    reviews.sync()
    for review in reviews.waiting():
        choices = ReviewContext(review).expected.choices
        assert [label for label, _ in choices] == labels
        with pytest.raises(Invalid, match="does not fit"):
            reviews.decide(review, answer=malformed)
        assert reviews.carry_out(review, answer=choices[0][1]).status == "succeeded"
    assert reviews.thread().status == "done"


def twins(reviews):
    twin = spec_from_target("twin=tests.support.bank:approval", REPOSITORY)
    reviews.load(SPECS["approval"], twin, SPECS["form"])


def test_a_thread_that_fits_two_graphs_waits_for_a_person_to_choose(reviews):
    twins(reviews)
    review = reviews.pause("approval")
    with pytest.raises(Invalid, match=r"several graphs \(approval, twin\)"):
        reviews.decide(review, answer=True)
    choose_graph(actor=REVIEWER, thread=review.thread, name="twin")
    assert reviews.carry_out(review, answer=True).graph == "twin"


def test_metadata_outranks_the_sources_setting_which_outranks_node_names(reviews):
    twins(reviews)
    change_source(actor=SHELL, source=reviews.source, graph="twin")
    assert ReviewContext(reviews.pause("approval")).match.graph.name == "twin"
    config = reviews.app.config("t-2", graph_id="approval")
    reviews.app.graph("approval").invoke({"amount": 1}, config)
    reviews.sync()
    assert ReviewContext(reviews.waiting("t-2")[0]).match.graph.name == "approval"


def test_a_wrongly_chosen_graph_is_refused_by_the_executor(reviews):
    review = reviews.pause(bank.line(renamed=bank.ask("Sure?")).compile())
    with pytest.raises(Invalid, match="No loaded graph has this thread's nodes"):
        reviews.decide(review, answer=True)
    choose_graph(actor=REVIEWER, thread=review.thread, name="form")
    before = reviews.app.rows()
    assert reviews.carry_out(review, answer=True).status == "refused"
    assert (review.status, reviews.app.rows()) == ("open", before)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"format": "date"}, "2026-12-31", "31/12/2026"),
        ({"format": "date-time"}, "2026-12-31T09:00:00Z", "2026-12-31 9 am"),
        ({"multipleOf": 0.01}, 19.99, 19.999),
    ],
)
def test_dates_and_cents_are_checked_as_a_person_would(schema, good, bad):
    assert (schema_problem(schema, good), bool(schema_problem(schema, bad))) == ("", True)
