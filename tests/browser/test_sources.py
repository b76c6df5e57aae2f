import os
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.apps import Application
from tests.support.browsers import serious_violations, sign_in
from timetravel.models import Review, Thread


@pytest.mark.parametrize("model", [Thread, Review])
def test_an_open_page_follows_its_source_as_it_is_lost_moved_and_removed(
    module_dashboard, page, tmp_path, model, request
):
    with Application(str(tmp_path / "bank.sqlite"), tmp_path) as app:
        app.start("form")
    served = module_dashboard.serve(app.address)
    request.addfinalizer(served.stop)
    sign_in(page, served.link_for("admin"))
    page.goto(served.url + model.objects.get().get_absolute_url())
    alert, admin = page.locator(".source-alert"), page.context.new_page()
    expect(alert).to_have_count(0)

    for file in Path(tmp_path).glob("bank.sqlite*"):
        os.renames(file, tmp_path / "new" / file.name)
    expect(alert).to_contain_text("its store is gone")
    assert serious_violations(page) == []
    admin.goto(f"{served.url}/health/")
    admin.get_by_role("link", name="The source bank cannot be read").click()
    admin.get_by_role("button", name="Pause syncing").click()
    expect(alert).to_contain_text("Syncing of bank is paused")

    admin.get_by_text("Settings and removal").click()
    admin.get_by_label("Its new address").fill(str(tmp_path / "new" / "bank.sqlite"))
    assert serious_violations(admin) == []
    admin.get_by_role("button", name="Use this address").click()
    admin.get_by_role("button", name="Resume syncing").click()
    expect(alert).to_have_count(0)

    admin.get_by_text("Settings and removal").click()
    admin.get_by_label("Type its name to confirm").fill("bank")
    admin.get_by_role("button", name="Remove this source").click()
    expect(page.get_by_text(f"This {model.__name__.lower()} is gone.")).to_be_visible()
