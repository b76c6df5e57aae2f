import re

from tests.support.reviews import signed_in


def test_a_rolled_back_thread_is_paused_at_a_step_called_rollback(live):
    live.start("journal", {"log": ["in"], "note": "wrong"})
    live.do("rollback", live.before("two"))
    page = signed_in("operator").get(live.thread.get_absolute_url())
    assert live.thread.status == "paused"
    assert re.search(r"<h2[^>]*>(?:(?!</h2>).)*Rollback", page.text, re.S)
    assert "Continue the run" in page.text
    live.do("continue")
    assert live.thread.status == "done"
