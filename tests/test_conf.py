"""Reading `timetravel.toml`. Each feature tests the rules of its own table."""

import json

import pytest

from timetravel import conf
from timetravel.accounts.safeguards import masking_digest, tables_of
from timetravel.errors import Invalid


@pytest.fixture
def read(tmp_path):
    def written(text, encoding="utf-8"):
        (tmp_path / "t.toml").write_bytes(text.encode(encoding))
        return conf.read_config(tmp_path / "t.toml")

    return written


def test_policies_are_stored_as_released_archives_have_them(read):
    tables = tables_of(read("[masking]\nreveal_period = 300\n[queues.q]\ndeadline = 5.0"))
    assert masking_digest(tables["masking"]) == (
        "23c3480347da6c6c13d329a2e4c58f63e1ce3bc2b0aee890da19cd989238b1e6"
    )
    assert json.dumps([tables["queues"]["q"][key] for key in ("deadline", "escalate_after")]) == (
        "[5.0, 0]"
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("workers = 1.5", "workers must be a positive whole number, without quotes."),
        ("workers = true", "workers must be a positive number, without quotes."),
        ("lease = 0", "lease must be a positive number, without quotes."),
        ("lease = nan", "lease must be a positive number, without quotes."),
        ("buttons = 1", "buttons must be a list."),
        ("buttons = [1]", "buttons[1] must be a table."),
        ("[sources.a]\nshema = 'x'", "sources.a.shema is not a setting. Did you mean schema?"),
        ("[sources.a]\nurl_env = ['hunter2']", "sources.a.url_env must be text."),
        ("[sources.a]\nkey_paths = [1]", "sources.a.key_paths must be a list of names."),
        ("[delivery]\napplications.a = 'hunter2'", "delivery.applications.a must be a table."),
    ],
)
def test_a_mistake_is_one_line_with_the_file_and_the_setting_but_no_value(
    read, tmp_path, text, said
):
    with pytest.raises(Invalid) as refused:
        read(text)
    assert str(refused.value) == f"{tmp_path / 't.toml'}: {said}"


def test_a_file_in_a_legacy_encoding_is_refused(read):
    with pytest.raises(Invalid, match="Save it as UTF-8"):
        read("[queues.q]\ntitle = 'Rückzahlung'", "cp1252")
