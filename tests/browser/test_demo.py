import pytest
from playwright.sync_api import expect

from tests.support.apps import REPOSITORY
from tests.support.browsers import serious_violations, sign_in
from timetravel.formats.review_shapes import SHAPES, JavaScriptMiddleware, read_calls
from timetravel.formats.tasks import Interrupt


def test_the_demo_tells_its_stories_on_pages_that_everyone_can_use(page, dashboard):
    sign_in(page, dashboard.serve(command="demo").link)
    (transfer,) = dashboard.api("reviews/?thread_id=transfer-7310")[1]["results"]
    (question,) = dashboard.api("reviews/?thread_id=ticket-4833")[1]["results"]
    waiting = dashboard.open_reviews()
    asked = [read_calls(Interrupt(review["value"])) for review in waiting]
    assert {type(calls) for calls in asked if calls} == set(SHAPES) - {JavaScriptMiddleware}
    (terms,) = [review for review in waiting if review["node"] == "underwrite"]
    assert (terms["response_schema"]["title"], transfer["kind"]) == ("Terms", "breakpoint")
    page.goto(f"{dashboard.url}/reviews/{transfer['id']}/")
    page.get_by_label("risk_score").fill("0.12")
    page.get_by_role("button", name="Approve and resume").click()
    expect(page.locator("#outcome")).to_contain_text("Sent $1240.00")
    threads = [f"/threads/?q={name}" for name in ("ticket-4821", "score-2207", "crawl-0093")]
    others = ["/threads/", "/reviews/", "/audit/", "/sources/", "/health/"]
    others += [f"/reviews/{review['id']}/" for review in (question, terms)]
    for url in (page.url, *(dashboard.url + path for path in threads + others)):
        page.goto(url)
        for scheme, width in (("light", 1280), ("dark", 375)):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 800})
            assert (url, scheme, serious_violations(page)) == (url, scheme, [])
            assert (url, page.evaluate("document.documentElement.scrollWidth")) == (url, width)

    page.goto(f"{dashboard.url}/threads/?q=score-2207")
    page.get_by_role("link", name="Compare with…").click()
    expect(page.locator("#step")).to_contain_text("choose another step")
    page.locator(".step", has_text="assign_tier").first.click()
    page.wait_for_url("**/*base=*")
    expect(page.locator("#step")).to_contain_text("nurture")
    page.reload()
    expect(page.locator("#step")).to_contain_text("nurture")

    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(f"{dashboard.url}/reviews/")
    page.get_by_label("Select all on this page").check()
    page.get_by_role("button", name="Approve selected").click()
    expect(page.locator("main")).to_contain_text("Only like reviews are decided together")
    page.wait_for_url("**/reviews/")
    expect(page.get_by_label("Select all on this page")).to_be_checked()

    assert page.goto(f"{dashboard.url}/nowhere/").status == 404
    page.get_by_role("link", name="API", exact=True).click()
    expect(page.get_by_text("/reviews/{id}/decision/")).to_be_visible()


@pytest.mark.parametrize("app", ["postgres"], indirect=True)
def test_an_admin_tests_attaches_pauses_uploads_and_removes_sources(page, dashboard, app, postgres):
    app.start("approval")
    role = f"reader_{app.address.rpartition('_')[2]}"
    postgres.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'hunter2' IN ROLE pg_read_all_data")
    url = app.address.replace("postgres@", f"{role}:hunter2@")
    sign_in(page, dashboard.serve().link)
    page.get_by_role("link", name="Add a source").click()
    address, form = (
        page.get_by_label("A SQLite path"),
        page.locator("form", has_text="Attach a store"),
    )
    address.fill(url.replace("hunter2", "hunter3"))
    form.get_by_role("button", name="Attach").click()
    expect(page.locator("#add-result")).to_contain_text("password authentication failed")
    expect(address).to_have_value(url.replace("hunter2", "hunter3"))
    address.fill(url)
    form.get_by_label("Name").fill("production")
    form.get_by_role("button", name="Test").click()
    expect(page.locator("#add-result")).to_contain_text("1 thread and 3 checkpoints")
    form.get_by_role("button", name="Attach").click()
    source = page.get_by_role("region", name="production")
    expect(source).to_contain_text("in sync")
    assert "hunter" not in page.content() + dashboard.log.read_text()
    source.get_by_role("button", name="Pause syncing").click()
    expect(source.locator(".status")).to_have_text("paused")

    stores = REPOSITORY / "tests/corpus/stores/wal-only"
    page.get_by_label("A SQLite file").set_input_files(stores / "store.sqlite")
    page.get_by_role("button", name="Upload").click()
    expect(page.locator("#upload-result")).to_contain_text("store.sqlite-wal")
    page.get_by_label("A SQLite file").set_input_files(sorted(stores.glob("store.sqlite*")))
    page.get_by_role("button", name="Upload").click()
    expect(page.get_by_text("store is archived: 3 threads")).to_be_visible()

    source.get_by_text("Settings and removal").click()
    source.get_by_label("Type its name").fill("production")
    with page.expect_response("**/sources/"):  # a poll must leave the open form alone
        pass
    source.get_by_role("button", name="Remove this source").click()
    expect(page.get_by_text("production is removed")).to_be_visible()
    assert [found["name"] for found in dashboard.api("sources/")[1]["results"]] == ["store"]
    assert app.state("approval").next == ("confirm",)
