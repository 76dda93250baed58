"""Docstrings are plain text, written for `help`. This griffe extension makes Markdown of them."""

import inspect
import re

import griffe

import starreach


def _markdown(paragraph: str) -> str:
    if paragraph.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    if all(re.match(r"\w+: ", line) for line in paragraph.split("\n")):
        paragraph = re.sub(r"^(\w+):", r"- `\1`:", paragraph, flags=re.M)
    # Outside code, brackets and stars are shapes and maths.
    return re.sub(r"(`[^`]*`)|[\[\]*<_]", lambda m: m[1] or f"&#{ord(m[0])};", paragraph)


class PlainText(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring is None:
            return
        text = obj.docstring.value
        if obj.is_function and obj.parent.is_module and obj.name in starreach.__all__:
            # A function gets the text of its options when it is imported.
            public = getattr(starreach, obj.name)
            text = inspect.getdoc(public) if public.__module__ == obj.parent.path else text
        obj.docstring.value = "\n\n".join(map(_markdown, text.split("\n\n")))
