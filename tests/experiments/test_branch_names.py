"""A thread's branches are named by how each came about, not by which one is live."""

from django.urls import reverse

from tests.support.reviews import signed_in
from timetravel.experiments.comparison import choose_branches


def names(reviews):
    """The live branch comes first."""
    reviews.sync()
    return [branch.name for branch in choose_branches(reviews.thread(), [], [], True)]


def before(app, node):
    history = app.graph("plain").get_state_history(app.config("t-1"))
    return [snapshot.config for snapshot in history if snapshot.next == (node,)][-1]


def test_an_edited_fork_is_not_the_original_though_it_is_live(reviews, app):
    app.start("plain")
    assert names(reviews) == ["The original"]
    graph = app.graph("plain")
    graph.invoke(None, graph.update_state(before(app, "second"), {"risk_score": 0.9}))
    assert names(reviews) == ["Edited after step 1", "The original"]
    page = (
        signed_in("viewer").get(reverse("timetravel:compare"), {"thread": reviews.thread().pk}).text
    )
    assert "Edited after step 1</a> <small>live</small>" in " ".join(page.split())
    app.start("plain")
    assert names(reviews) == ["Edited after step 1", "The original"]


def test_a_replay_and_new_input_at_an_old_step_say_so(reviews, app):
    app.start("plain")
    app.graph("plain").invoke(None, before(app, "third"))
    app.graph("plain").invoke({"risk_score": 0.5}, before(app, "second"))
    assert names(reviews) == ["New input after step 1", "Replayed from step 2", "The original"]


def test_two_branches_that_came_about_alike_can_be_told_apart(reviews, app):
    app.start("plain")
    edits = [app.graph("plain").update_state(before(app, "second"), {"amount": n}) for n in (1, 2)]
    ends = [edit["configurable"]["checkpoint_id"][-4:] for edit in reversed(edits)]
    assert names(reviews) == [*(f"Edited after step 1 ({end})" for end in ends), "The original"]


def test_a_reviewers_edit_names_its_turn_but_not_the_later_ones(reviews, app):
    reviews.carry_out(reviews.pause("approval"), answer=True, edits={"amount": "9"})
    assert names(reviews) == ["Edited by reviewer-1 after step 1"]
    app.start("approval")
    assert names(reviews) == ["The original"]


def test_a_thread_whose_id_was_used_again_has_two_beginnings(reviews, app):
    app.start("plain")
    reviews.sync()
    app.saver.delete_thread("t-1")
    app.start("plain")
    assert names(reviews) == ["Started again", "The original"]
