import re

from tests.support.apps import REPOSITORY

STATIC = REPOSITORY / "static/timetravel"
# Classes that are put together from one of these and a value.
FAMILIES = ("branch-", "depth-", "columns-", "from-", "by-")


def text_of(folder, pattern):
    return "\n".join(path.read_text() for path in (REPOSITORY / folder).rglob(pattern))


def test_every_stylesheet_is_linked_and_every_link_has_its_stylesheet():
    linked = re.findall(r"static 'timetravel/([\w-]+\.css)'", text_of("templates", "*.html"))
    assert set(linked) == {path.name for path in STATIC.glob("*.css")}


def test_no_rule_is_for_a_class_or_an_id_that_nothing_names():
    sources = [text_of("templates", "*.html"), text_of("timetravel", "*.py")]
    sources += [path.read_text() for path in STATIC.glob("*.js")]
    named = set(re.findall(r"[\w-]+", "\n".join(sources)))
    rules = re.sub(r"/\*.*?\*/", "", text_of(STATIC, "*.css"), flags=re.S)
    styled = set(re.findall(r"[.#]([a-z][\w-]*)", " ".join(re.findall(r"([^{};]*){", rules))))
    assert {name for name in styled - named if not name.startswith(FAMILIES)} == set()
