"""Reading a page without regard to how its template is laid out."""

import html
import re


def compact(reply):
    """The page's HTML with each run of white space as one space, and none at a tag's end."""
    return " ".join(reply.text.split()).replace(" >", ">")


def hidden_inputs(reply):
    found = re.findall(r'type="hidden" name="([^"]+)" value="([^"]*)"', compact(reply))
    return {name: html.unescape(value) for name, value in found}
