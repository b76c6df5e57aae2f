import io
import json
from urllib.parse import urlencode

import pytest
from django.core.management import call_command

from tests.accounts.masking import planted
from tests.support.api import Api
from tests.support.reviews import signed_in
from timetravel.accounts.masking import masked
from timetravel.audit.log import details_of, find_entries
from timetravel.conf import MaskRules, read_config
from timetravel.errors import Invalid
from timetravel.formats.values import MASK
from timetravel.models import Source, Thread
from timetravel.threads.views.detail import TABS


@pytest.mark.slow
def test_no_tab_of_any_step_shows_a_secret(thread):
    client, shown = signed_in("admin"), ""
    for each in Thread.objects.all():
        steps = each.checkpoint_set.values_list("checkpoint_id", flat=True)
        queries = [{"checkpoint": step, "tab": tab} for step in steps for tab in ("", "tasks")]
        queries += [{"tab": tab} for tab in TABS] + [{"base": min(steps)}, {"find": "card"}]
        for query in queries:
            shown += client.get(f"{each.get_absolute_url()}?all=1&{urlencode(query)}").text
    for name in planted.Account.__annotations__:
        shown += client.get(thread.get_absolute_url(), {"tab": "blame", "field": name}).text
    assert "HUSH" not in shown
    for kept in ("my card is", "Ann was declined on", "postgres://app:", "52 tokens"):
        assert kept in shown
    assert f"From {MASK} to {MASK}" in client.get("/threads/1/?tab=conversation").text


def test_a_diff_says_which_masked_fields_changed(thread):
    changes = {c["name"]: c for c in Api().get(f"threads/{thread.pk}/diff/")[1]["changes"]}
    hidden = {"kind": "changed", "before": MASK, "after": MASK}
    for name in ("api_key", "vault", "pin"):
        assert changes[name] == hidden | {"name": name}
    assert changes["customer"]["parts"] == [hidden | {"name": "ssn"}]
    page = signed_in("viewer").get(thread.get_absolute_url()).text
    assert page.count("The masked value changed.") == 7
    assert page.count("A masked part changed too.") == 1


def test_the_history_command_masks_unless_it_is_given_a_reason(thread):
    def history(*arguments):
        call_command("history", *arguments, stdout=(out := io.StringIO()))
        return out.getvalue()

    assert "HUSH" not in history() + history("--json")
    assert not find_entries(event="thread.unmasked").exists()
    report = json.loads(history("paused", "--json", "--reveal", "Moving the data"))
    assert report["checkpoints"][-1]["values"]["vault"] == "HUSHvault2"
    assert details_of(find_entries(event="thread.unmasked").get())["reason"] == "Moving the data"


def test_rules_of_one_source_cover_its_experiments_and_no_other_source(archive, rules):
    rules(sources={"bank": MaskRules(fields=["iban"], readable=["token"])})
    bank, shop = (Source.objects.create(name=name, kind="push") for name in ("bank", "shop"))
    experiments = Source.objects.create(
        name="experiments", kind=Source.Kind.EXPERIMENTS, origin=bank
    )
    value = {"iban": "DE1", "token": "ETH"}
    assert masked(value, bank) == masked(value, experiments) == {"iban": MASK, "token": "ETH"}
    assert masked(value, shop) == {"iban": "DE1", "token": MASK}
    assert masked(value) == {"iban": MASK, "token": MASK}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("patterns = ['(']", "masking.patterns has '(', which is not valid"),
        ("patterns = ['a*']", "matches empty text"),
        (r'patterns = ["\bcard"]', "Put it in single quotes"),
        ("sources.bank.fields = ['cards[0]']", "masking.sources.bank.fields has 'cards[0]'"),
        ("fields = ['a..b']", "is not a path"),
        ("reveal_roles = ['agent']", "Choose from viewer"),
    ],
)
def test_a_bad_rule_is_refused_with_its_cause(tmp_path, table, cause):
    (path := tmp_path / "timetravel.toml").write_text(f"[masking]\n{table}\n")
    with pytest.raises(Invalid) as refused:
        read_config(path)
    assert cause in str(refused.value)
