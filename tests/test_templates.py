import re
from pathlib import Path

from django.template.loader import get_template

TEMPLATES = Path(__file__).parents[1] / "templates"


def test_every_template_finds_its_tags_and_filters():
    names = [str(path.relative_to(TEMPLATES)) for path in TEMPLATES.rglob("*.html")]
    assert names
    for name in names:
        get_template(name)


def test_every_posted_form_has_its_token_and_every_poll_morphs():
    """The token makes a form act once. A poll that replaced its part would close what is open."""
    text = " ".join(" ".join(path.read_text().split()) for path in TEMPLATES.rglob("*.html"))
    forms = re.findall(r'<form [^>]*method="post".*?</form>', text)
    assert len(forms) > 50
    assert [form[:80] for form in forms if "{% csrf_token %}" not in form] == []
    polls = re.findall(r'<\w+ [^<>]*hx-trigger="every[^<>]*>', text)
    assert len(polls) > 10
    assert [poll for poll in polls if "outerHTML" in poll and " hidden " not in poll] == []
