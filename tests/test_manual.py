"""The manual's links, routes, commands and settings, against the code."""

import argparse
import re

from django.core.management import get_commands, load_command_class

from tests.support.apps import REPOSITORY
from timetravel import conf
from timetravel.urls import api_urlpatterns

README = REPOSITORY / "README.md"
CONTRIBUTING = REPOSITORY / "CONTRIBUTING.md"
PAGES = {
    path: path.read_text() for path in (README, CONTRIBUTING, *sorted(REPOSITORY.glob("docs/*.md")))
}


def links(path):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[path])


def anchors(path):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", PAGES[path]), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    broken = []
    for path in PAGES:
        for name, anchor in links(path):
            target = (path.parent / name).resolve() if name else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((path.name, name, anchor))
    assert broken == []
    assert set(PAGES) - {REPOSITORY / name for name, _ in links(README)} == {README}


def test_the_files_that_the_developers_pages_name_exist():
    text = PAGES[CONTRIBUTING] + PAGES[REPOSITORY / "docs/architecture.md"]
    named = re.findall(r"`([\w/]+(?:\.py|\.html|/))`", text)
    roots = [REPOSITORY / folder for folder in ("", "timetravel", "templates/timetravel")]
    assert len(named) > 50
    assert [name for name in named if not any((root / name).exists() for root in roots)] == []


def routes(patterns, prefix=""):
    for pattern in patterns:
        route = prefix + re.sub("<.*?>", "{id}", str(pattern.pattern))
        if hasattr(pattern, "url_patterns"):
            yield from routes(pattern.url_patterns, route)
        elif view := getattr(pattern.callback, "cls", None):
            methods = ("get", "post", "put", "patch", "delete")
            offered = getattr(pattern.callback, "actions", None) or dir(view)
            yield from ((method.upper(), route) for method in methods if method in offered)


def test_the_api_page_lists_exactly_the_routes():
    listed = re.findall(r"`([A-Z, ]+) ([a-z]\S*)`", PAGES[REPOSITORY / "docs/api.md"])
    stated = {(method, route) for methods, route in listed for method in methods.split(", ")}
    assert stated == set(routes(api_urlpatterns))


def flags(parser):
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for verb in action.choices.values():
                yield from flags(verb)


def test_every_command_in_the_manual_exists_with_its_flags():
    code = re.findall(r"(?s)```.*?```|`[^`]+`", "\n".join(PAGES.values()))
    used = re.findall(r"(?m)(?:^|[`(]|\$ )timetravel ([a-z]+)\b([^`#\n]*)", "\n".join(code))
    apps, wrong = get_commands(), []
    for name, rest in used:
        known = set(flags(load_command_class(apps[name], name).create_parser("timetravel", name)))
        wrong += [(name, flag) for flag in re.findall(r"--[\w-]+", rest) if flag not in known]
    assert wrong == []
    assert {name for name, _ in used} >= {name for name in apps if apps[name] == "timetravel"}


def settings_in(section):
    """Those of a table, and of every kind of table that is derived from it."""
    yield from (field.alias or name for name, field in section.model_fields.items())
    for derived in section.__subclasses__():
        if derived.__module__.startswith("timetravel."):
            yield from settings_in(derived)


def test_every_setting_is_in_the_manual():
    words = set(re.findall(r"\w+", "\n".join(PAGES.values())))
    assert {"lease", "apprise_env"} < set(settings_in(conf.Section)) <= words
