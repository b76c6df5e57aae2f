import gzip
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection

from tests.support.archives import on_both_archives
from tests.support.reviews import REVIEWER, signed_in
from tests.threads.logs.lines import AT, jsonl, load
from timetravel.archive import fulltext
from timetravel.audit.log import details_of, find_entries
from timetravel.errors import Forbidden
from timetravel.models import LogLine, Passage
from timetravel.threads.logs.storage import store_lines


@pytest.mark.slow
@on_both_archives
def test_repeated_lines_are_kept_and_a_repeated_file_adds_only_what_is_new(archive):
    retrying = jsonl({"message": "retrying \x00\ud800"})
    assert load(retrying * 600).added == 600
    assert load(gzip.compress(retrying.encode() * 600)).added == 0
    longer = load(retrying * 601 + jsonl({"message": "gave up"}))
    assert (longer.added, longer.known, LogLine.objects.count()) == (2, 600, 602)
    assert [details_of(entry)["added"] for entry in find_entries(event="logs.imported")] == [
        2,
        0,
        600,
    ]
    assert fulltext.matching(["gave", "up"]).get().line.message == "gave up"


@on_both_archives
def test_imports_that_race_store_each_line_once(archive):
    def run(_):
        try:
            return load(jsonl(*({"message": f"line {n}"} for n in range(300)))).added
        finally:
            connection.close()

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(run, range(3))) == 300
    assert LogLine.objects.count() == Passage.objects.count() == 300


def test_secrets_reach_neither_the_line_nor_the_index(archive):
    fields = {"api_key": "planted", "calls": [{"password": ["planted"]}], "max_tokens": 5}
    message = "bad credentials: user is locked, token=planted at postgresql://u:planted@db/x"
    load(jsonl({"message": message, "exc_info": "Authorization: Bearer planted", "extra": fields}))
    (line,) = LogLine.objects.values()
    assert "planted" not in repr(line)
    assert line["message"].startswith("bad credentials: user is locked, token=***")
    assert line["fields"]["max_tokens"] == 5
    assert not fulltext.matching(["planted"]).exists()


def test_a_reviewer_may_not_store_lines(archive):
    with pytest.raises(Forbidden):
        store_lines(actor=REVIEWER, entries=[])
    assert signed_in("reviewer").get("/logs/upload/").status_code == 403


def test_the_upload_page_lists_bad_lines_and_keeps_the_rest(archive):
    def upload(text, **options):
        file = SimpleUploadedFile("app.log", text.encode())
        return signed_in("engineer").post("/logs/upload/", {"file": file, **options})

    text = "2026-03-04 10:14:02 INFO kept\n01/02/2026 10:00:00 INFO which month?\n"
    page = upload(text, timezone="+01:00").text
    assert "app.log: 1 line added, 0 already held, 1 bad." in page
    assert "Line 2: the time" in page
    assert LogLine.objects.get().time.hour == 9
    refused = upload("just words")
    assert (refused.status_code, "No line of app.log can be read" in refused.text) == (400, True)


def test_the_command_names_bad_lines_and_fails_only_if_nothing_can_be_read(dashboard, tmp_path):
    (tmp_path / "app.jsonl").write_text(jsonl({"message": "kept", "thread_id": "t"}) + f'{{"{AT}\n')
    done = dashboard.run("logs", "import", "app.jsonl")
    assert (done.returncode, done.stdout) == (
        0,
        "app.jsonl: 1 line added, 0 already held, 1 bad.\n",
    )
    assert done.stderr.startswith("app.jsonl, line 2: it is not valid JSON")
    failed = dashboard.run("logs", "import", "absent.log")
    assert failed.returncode == 1
    assert failed.stderr == "timetravel: absent.log cannot be read: No such file or directory.\n"
