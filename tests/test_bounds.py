"""For `make test-bounds`: what has no other test that runs on every supported LangGraph."""

import sys
from pathlib import Path

import pytest

import timetravel
from tests.support.api import Api
from tests.support.apps import REPOSITORY
from tests.support.reviews import classify_as_safe
from timetravel import demo
from timetravel.errors import Invalid


def test_a_copy_of_the_tests_without_the_package_tries_the_installed_one():
    expected = REPOSITORY if (REPOSITORY / "timetravel").is_dir() else sys.prefix
    assert Path(timetravel.__file__).is_relative_to(expected)


def test_a_fork_runs_with_its_edit_and_leaves_the_store_alone(reviews):
    reviews.pause("approval")
    classify_as_safe("approval")
    api, thread, stored = Api(), reviews.thread(), reviews.app.rows()
    points = api.get(f"threads/{thread.pk}/checkpoints/")[1]["results"]
    start = next(point["id"] for point in points if point["next"] == ["prepare"])
    body = {"checkpoint_id": start, "edits": {"amount": "40.00"}, "name": "less"}
    started = api.post(f"threads/{thread.pk}/forks/", body)[1]
    reviews.drain()
    (question,) = api.get(f"experiments/{started['experiment']['id']}/")[1]["questions"]
    assert question["value"]["amount"] == "40.00"
    assert reviews.app.rows() == stored


def test_the_demo_names_the_langgraph_that_it_needs(monkeypatch):
    monkeypatch.setattr(demo, "version", lambda name: "1.10.0")
    demo.require_langgraph()
    monkeypatch.setattr(demo, "version", lambda name: "1.2.9")
    with pytest.raises(Invalid, match=r"needs LangGraph 1\.3"):
        demo.require_langgraph()
