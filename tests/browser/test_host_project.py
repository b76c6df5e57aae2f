import re
import sys
from urllib.parse import urljoin, urlsplit

from playwright.sync_api import expect

from tests.support.apps import REPOSITORY
from tests.support.browsers import sign_in
from tests.support.dashboards import Dashboard

MANAGE = f"""#!{sys.executable}
import os, sys
sys.path.insert(0, {str(REPOSITORY)!r})
os.environ["DJANGO_SETTINGS_MODULE"] = "tests.host.settings"
from django.core.management import execute_from_command_line
execute_from_command_line()
"""
ADDRESS = re.compile(r'(href|src|hx-get|action|hx-post)="([^"#][^"]*)"')


def test_it_works_under_a_prefix_in_a_project_with_its_own_users(page, app, tmp_path):
    (manage := tmp_path / "manage.py").write_text(MANAGE)
    manage.chmod(0o755)
    app.start("transfer")
    with Dashboard(None, tmp_path, script=str(manage)) as project:
        project.serve(app.address, "--graphs", app.langgraph_json())
        page.goto(f"{project.url}/ops/reviews/")
        expect(page.get_by_text("The company's own sign-in")).to_be_visible()
        added = project.run(
            "user", "add", "admin@shop.example", "--role", "admin", "--url", project.url
        )
        sign_in(page, added.stdout.strip())
        page.get_by_role("link", name="Reviews").click()
        page.get_by_role("link", name="Paused before transfer_funds").click()
        page.get_by_label("amount").fill("12.50")
        expect(page.locator("#preview")).to_contain_text("12.50")
        page.get_by_role("button", name="Approve and resume").click()
        expect(page.locator("#decided")).to_contain_text("admin@shop.example")
        expect(page.locator("#run-status")).to_have_text("succeeded")
        assert app.payments() == ["Decimal('12.50')"]

        seen, pending = {}, [page.url, f"{project.url}/ops/reviews/?view=decided"]
        while pending:
            url = pending.pop()
            if (path := urlsplit(url).path) in seen:
                continue
            reply = page.request.get(url)
            seen[path] = reply.status
            html = reply.text() if "html" in reply.headers.get("content-type", "") else ""
            for kind, target in ADDRESS.findall(html):
                found = urljoin(url, target.replace("&amp;", "&"))
                assert found.startswith((f"{project.url}/ops/", f"{project.url}/assets/")), (
                    url,
                    target,
                )
                pending += [] if kind in ("action", "hx-post") else [found]
        assert {path: status for path, status in seen.items() if status != 200} == {}
        assert len(seen) > 25 and "Traceback" not in project.log.read_text()
