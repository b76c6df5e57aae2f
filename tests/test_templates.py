from pathlib import Path

from django.template.loader import get_template

TEMPLATES = Path(__file__).parents[1] / "templates"


def test_every_template_finds_its_tags_and_filters():
    names = [str(path.relative_to(TEMPLATES)) for path in TEMPLATES.rglob("*.html")]
    assert names
    for name in names:
        get_template(name)
