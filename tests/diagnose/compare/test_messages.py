"""The table of messages, and how its words are filled in."""

import ast
import re
from pathlib import Path
from string import Formatter

import pytest

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.outcome import Message, Text
from precaudit.numerics.formats import BF16

SOURCES = {path: path.read_text("utf-8") for path in Path(messages.__file__).parent.rglob("*.py")}


@pytest.mark.parametrize(
    ("template", "facts", "words"),
    [
        ("{names} differ", {"names": list("abcde")}, "a, b, c and 2 more differ"),
        ("{names:5}", {"names": list("abcde")}, "a, b, c, d and e"),
        ("in {format}, by {gap:.1e}", {"format": BF16, "gap": 0.25}, "in bf16, by 2.5e-01"),
        ("apart{gap:? by {gap:.0%}}.", {"gap": 0.25}, "apart by 25%."),
        ("apart{gap:? by {gap:.0%}}.", {"gap": None}, "apart."),
        ("{name}", {"name": "layers.{i}"}, "layers.{i}"),
    ],
)
def test_facts_in_words(template, facts, words):
    assert Text(template)(**facts) == words


def test_every_row_is_used():
    code = "".join(SOURCES.values())
    rows = [name for name in vars(messages) if name.isupper()]
    assert [name for name in rows if not re.search(rf"\b{name}\b(?! =)", code)] == []


def row_of(call):
    """For `messages.X(...)`, `messages.X.at(...)` and `Clue(messages.X, ...)`."""
    node = call.args[0] if getattr(call.func, "id", "") == "Clue" else call.func
    found = re.fullmatch(r"messages\.(\w+)(\.at)?", ast.unparse(node))
    return found and getattr(messages, found[1])


def test_a_row_is_given_every_fact_that_it_names():
    """Many rows are for rare cases, where a missing fact would end the comparison with an error."""
    nodes = (node for source in SOURCES.values() for node in ast.walk(ast.parse(source)))
    calls = [node for node in nodes if isinstance(node, ast.Call) and (node.args or node.keywords)]
    checked = 0
    for call in calls:
        row, given = row_of(call), {keyword.arg for keyword in call.keywords}
        if not row or None in given:
            continue
        parts = row._asdict() if isinstance(row, Message) else {"text": row}
        for part, template in parts.items():
            if part != "kind" and part not in given:
                fields = [field for _, field, _, _ in Formatter().parse(template) if field]
                assert {re.split(r"[.\[]", field)[0] for field in fields} <= given, ast.unparse(call)
                checked += 1
    assert checked > 100
