"""The browser tests' own checks can fail."""

from tests.support.browsers import serious_violations


def test_serious_violations_are_found_and_mild_ones_are_not(page):
    page.set_content(
        '<html lang="en"><title>t</title><h4>Outside any landmark</h4><input>'
        '<p style="color: #ddd">Faint</p>'
    )
    assert serious_violations(page) == [
        ("color-contrast", ['<p style="color: #ddd">Faint</p>']),
        ("label", ["<input>"]),
    ]
