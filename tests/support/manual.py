"""Running the snippets of a page of the manual."""

import doctest
import re

LENIENT = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def snippets(page):
    return re.findall(r"```(python|pycon)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run_page(page):
    names = {"__name__": "manual"}
    assert snippets(page)
    for language, code in snippets(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            test = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
            runner = doctest.DocTestRunner(optionflags=LENIENT)
            assert runner.run(test, clear_globs=False).failed == 0
            names.update(test.globs)
