"""How the API pages of the site read the docstrings."""

import griffe


class Docstrings(griffe.Extension):
    """Shows doctests as code, and gives a class that borrows its base's docstring that one."""

    def on_instance(self, *, obj, **_):
        if obj.docstring and ">>> " in obj.docstring.value:
            text, prompt, examples = obj.docstring.value.partition(">>> ")
            obj.docstring.value = f"{text}```pycon\n{prompt}{examples}\n```"

    def on_class(self, *, cls, **_):
        if "__doc__" in cls.members:
            text = cls.mro()[0].docstring.value
            cls.docstring = griffe.Docstring(text, parent=cls, parser="google")
