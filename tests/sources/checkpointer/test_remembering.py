"""A saver that remembers a thread must read what a new saver would, whatever happened since."""

import shutil

import pytest
from django.db import OperationalError, connection
from django.db.backends.base.base import BaseDatabaseWrapper
from langgraph.types import Command

import timetravel
from tests.support.archives import on_both_archives
from timetravel.audit.verification import export_lines, verify
from timetravel.models import Checkpoint, Review, Thread


def read_afresh(config):
    with timetravel.Checkpointer() as fresh:
        return fresh.get_tuple(config)


@pytest.mark.parametrize("lost", ["yes", "yes, " * 30], ids=["short", "long"])
def test_an_answer_that_a_restore_undid_is_not_read_from_memory(
    saver, bind, config, transfer, tmp_path, lost
):
    path, backup = connection.settings_dict["NAME"], tmp_path / "backup"

    def copy(source, target):
        saver.close()
        connection.close()
        shutil.copy(source, target)

    bind("approval").invoke(transfer, config())
    head = saver.get_tuple(config()).config
    copy(path, backup)
    saver.put_writes(head, [("__resume__", lost)], "task")
    copy(backup, path)
    with timetravel.Checkpointer() as other:
        other.put_writes(head, [("__resume__", lost.replace("yes", "no"))], "task")
    assert saver.get_tuple(config()) == read_afresh(config())


@on_both_archives
def test_a_commit_whose_acknowledgement_is_lost_is_stored_once(
    saver, bind, config, transfer, tmp_path, monkeypatch
):
    commit, commits = BaseDatabaseWrapper._commit, []

    def lose_every_third(database):
        commit(database)
        commits.append(database)
        if len(commits) % 3 == 0:
            database.close()
            raise OperationalError("the server closed the connection")

    monkeypatch.setattr(BaseDatabaseWrapper, "_commit", lose_every_third)
    bind("nested").invoke(transfer, config(), durability="sync")
    assert bind("nested").invoke(Command(resume=True), config())["outcome"] == "sent"
    monkeypatch.undo()
    assert saver.get_tuple(config()) == read_afresh(config())
    assert Thread.objects.get().checkpoint_count == Checkpoint.objects.count() == 10
    assert (tmp_path / "ledger").read_text().count("\n") == 1
    verify(export_lines())


@pytest.mark.parametrize("archive", ["postgres"], indirect=True)
def test_a_project_that_keeps_naive_times_can_pause_and_resume(
    archive, bind, config, transfer, settings
):
    settings.USE_TZ = False
    with timetravel.Checkpointer("naive") as saver:
        bind("approval", saver).invoke(transfer, config())
        assert Review.objects.get().status == "open"
        assert bind("approval", saver).invoke(Command(resume=True), config())["outcome"] == "sent"
    settings.USE_TZ = True
    times = sorted(Checkpoint.objects.values_list("time", flat=True))
    assert Thread.objects.values_list("started_at", "updated_at").get() == (times[0], times[-1])
