import pytest

from timetravel.conditions import evaluate
from timetravel.conf import read_config
from timetravel.errors import Invalid

FACTS = {
    "tool": "refund",
    "args": {"amount": 500, "text": "5000.01", "rush": False, "tags": ["vip"], "odd key": None},
    "state": {"amount": "0.30000000000000001"},
}


@pytest.mark.parametrize(
    ("condition", "result"),
    [
        ("args.amount > 499.99", True),
        ("args.amount > 500", False),
        ("100 <= args.amount < 501", True),
        ("args.text > 5000", True),
        ("state.amount > 0.3", True),
        ("args.amount == '500.0'", True),
        ("args.rush == 0", False),
        ("args.rush == false and not args.rush", True),
        ("args['odd key'] == null", True),
        ("'vip' in args.tags and args.tags[0] != 'new'", True),
        ("tool in ['mail', 'refund']\n  and args.amount > -1", True),
        ("'fun' not in tool", False),
        ("args.missing > 5", None),
        ("not args.missing", None),
        ("tool > 5", None),
        ("args.rush > 0", None),
        ("tool == 'mail' and args.missing > 5", False),
        ("tool == 'refund' or payload.x", True),
    ],
)
def test_a_condition_is_true_false_or_not_known(condition, result):
    assert evaluate(condition, FACTS) is result


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('when = "amount > 5"', r"queues.q.when is not a condition: amount is not known"),
        ('when = "args.amount >"', "write it like"),
        ("when = \"false and __import__('os')\"", "is not a path"),
        ('two_approvals_when = "args.amount + 1 > 5"', "is not a path"),
        ('when = "args.x is null"', "use == or !="),
        (f'when = "{"(" * 400}"', "write it like"),
        ("default_after = 5", "exactly one of default and default_answer"),
        ('default = "reject"', "default_after goes with"),
        ('default_after = 5\ndefault = "yes"', '"approve" or "reject"'),
        ("default_after = 5\ndefault_answer = 2026-01-01", "Put a date in quotes"),
        ('escalate_to = ["lead"]', "escalate_after is missing"),
        ("for_end_user = true\ndeadline = 5", "takes no deadline"),
        ('notify = ["mial"]', "no table delivery.channels.mial"),
        ('reviewer = ["x"]', "Did you mean reviewers"),
        ('deadline = "1h"', "queues.q.deadline must be a positive number"),
        ('[[buttons]]\nlabel = "Yes"', r"buttons\[1\].answer is missing"),
    ],
)
def test_a_faulty_queue_is_refused_by_name(tmp_path, table, message):
    (path := tmp_path / "timetravel.toml").write_text(f"[queues.q]\n{table}")
    with pytest.raises(Invalid, match=message):
        read_config(path)
