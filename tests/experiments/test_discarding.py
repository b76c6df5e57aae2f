import re

from tests.support.reviews import signed_in
from timetravel.conf import ExperimentsConfig
from timetravel.experiments.queries import blocked_calls_of


def test_a_result_that_was_written_is_not_dropped_for_a_real_call(experiments, configure):
    configure(experiments=ExperimentsConfig(guarded_nodes=["pay"], safe_nodes=["*"]))
    experiments.record("paying")
    held, client = experiments.fork("price", edits={"amount": "60"}), signed_in("engineer")
    (call,), paid = blocked_calls_of(held), experiments.app.payments()
    form = {"run": held.run_id, f"call.{call.key}": "run", f"result.{call.key}": '{"log": ["x"]}'}
    url = f"{held.get_absolute_url()}continue/"
    page = client.post(url, form).text
    experiments.drain()
    assert "The fields that the node returns, as JSON" in page
    assert "would leave out the result that you wrote for pay" in page
    assert experiments.app.payments() == paid
    name, token = re.search(r'name="(discard\.[^"]+)"\s+value="(\w+)"', page).groups()
    assert client.post(url, form | {name: token}).status_code == 302
    experiments.drain()
    assert len(experiments.app.payments()) == len(paid) + 1
