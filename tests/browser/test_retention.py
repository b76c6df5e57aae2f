from playwright.sync_api import expect

from tests.support.apps import Application
from tests.support.browsers import serious_violations, sign_in
from timetravel.models import Thread

SETTINGS = '[retention]\npreset = "standard"\nthin_after_days = 0\n'


def test_an_admin_thins_holds_and_erases(module_dashboard, page, tmp_path):
    with Application(str(tmp_path / "bank.sqlite"), tmp_path) as app:
        for thread_id in ("t-1", "t-2"):
            app.start("plain", thread_id)
    (module_dashboard.folder / "timetravel.toml").write_text(SETTINGS)
    assert module_dashboard.run("ingest", app.address).returncode == 0
    assert "Removed 4 checkpoints" in module_dashboard.run("retention", "apply").stdout
    served = module_dashboard.serve()
    sign_in(page, served.link_for("admin"))

    page.goto(served.url + Thread.objects.get(thread_id="t-1").get_absolute_url())
    expect(page.locator("#steps")).to_contain_text("2 checkpoints removed by retention")
    page.get_by_role("link", name="Legal hold…").click()
    page.get_by_label("What it is for").fill("Case 114")
    assert serious_violations(page) == []
    page.get_by_role("button", name="Place the hold").click()
    expect(page.locator("#held")).to_contain_text("Case 114")
    assert serious_violations(page) == []

    page.goto(f"{served.url}/retention/")
    page.get_by_role("button", name="Dry run").click()
    expect(page.locator("#result")).to_contain_text("Nothing is due")
    assert serious_violations(page) == []
    page.get_by_label("Business key", exact=True).fill("order_id=ORD-7")
    page.get_by_role("button", name="Find what would go").click()
    expect(page.locator("main")).to_contain_text("It stays. Thread 't-1' is under a legal hold.")
    assert serious_violations(page) == []
    page.get_by_label("Also delete in the application's store").check()
    page.get_by_label("Type erase to confirm").fill("erase")
    page.get_by_role("button", name="Erase 1 thread for good").click()
    expect(page.get_by_role("heading", name="Erased in part")).to_be_visible()
    assert [thread.thread_id for thread in Thread.objects.all()] == ["t-1"]

    page.get_by_role("link", name="Retention").click()
    page.get_by_role("button", name="Lift…").click()
    page.get_by_role("button", name="Lift the hold").click()
    expect(page.locator("main")).to_contain_text("No thread is under a legal hold")
