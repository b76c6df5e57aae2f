from contextlib import closing

import pytest

from tests.experiments import graphs
from tests.experiments.suites import shop
from tests.experiments.support import ENGINEER, Experiments, before, spec
from tests.support.apps import REPOSITORY
from timetravel.experiments.suites.actions import save_case
from timetravel.experiments.suites.runs import CaseRunner
from timetravel.experiments.suites.storage import pack
from timetravel.models.experiments import Case
from timetravel.runner.protocol.specs import spec_from_target

NAMES = [name for name, value in vars(graphs).items() if hasattr(value, "get_subgraphs")]


def shop_spec(version="graph"):
    return spec_from_target(f"shop=tests.experiments.suites.shop:{version}", REPOSITORY)


@pytest.fixture(scope="session")
def runner():
    """One child for all the tests that need no run of their own."""
    versions = [
        spec_from_target(f"tests.experiments.suites.shop:{name}", REPOSITORY)
        for name in shop.VERSIONS
    ]
    with closing(CaseRunner([shop_spec(), *versions, *map(spec, NAMES)], ())) as shared:
        yield shared


class Suites(Experiments):
    def shop(self, *thread_ids, **values):
        self.load(shop_spec())
        for thread_id in thread_ids or ["t-1"]:
            self.app.invoke(shop.graph, thread_id, shop.order() | values)
        self.sync()
        (self.app.folder / "ledger").unlink(missing_ok=True)
        self.stored = self.store_bytes()
        return self.thread(thread_id)

    def save(self, node, *, name="", suite="checkout", **definition):
        point = before(self.thread(), node) if isinstance(node, str) else node
        return save_case(
            actor=ENGINEER,
            suite=suite,
            thread=self.thread(),
            **point.key._asdict(),
            name=name or f"case {Case.objects.count() + 1}",
            definition=definition,
        )

    def run(self, case, version=None):
        case = Case.objects.get(pk=case.pk)
        return self.runner.run(pack(case) | {"graph": version or case.graph})


@pytest.fixture
def suites(archive, app, host, runner):
    """Whatever a test does, the application's store must end as its last own call left it."""
    with Suites(app, host) as found:
        found.runner = runner
        yield found
        assert found.stored is None or found.stored == found.store_bytes()
