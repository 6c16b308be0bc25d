"""Every public function and class describes its arguments, its result and its errors."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "flower_raco"


@cache
def modules():
    return {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


@cache
def classes():
    nodes = (node for tree in modules().values() for node in tree.body)
    return {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}


def name_of(node):
    return node.target.id if isinstance(node, ast.AnnAssign) else getattr(node, "name", "_")


def inherited(cls):
    """The names of the members of a class's bases within the package."""
    names = set()
    for base in cls.bases:
        parent = classes().get(ast.unparse(base).partition("[")[0])
        if parent and parent is not cls:
            names |= {*map(name_of, parent.body), *inherited(parent)}
    return names


def describes(text, name):
    return re.search(rf"^ +\**{name}:", text, re.MULTILINE)


def gaps_in_function(node, text):
    if not text:
        yield "no docstring"
        return
    decorators = ast.unparse(node.decorator_list)
    for argument in ast.walk(node.args):
        is_own = isinstance(argument, ast.arg) and argument.annotation
        if is_own and not argument.arg.startswith("_") and not describes(text, argument.arg):
            yield f"no entry for {argument.arg} under Args"
    has_result = ast.unparse(node.returns or ast.Constant(None)) not in ("None", "NoReturn")
    says_result = re.search(r"^(Returns:|Yields:)|\A(Return|Yield)", text, re.MULTILINE)
    if has_result and not says_result and not re.search("property|contextmanager", decorators):
        yield "no Returns or Yields, nor a summary that starts with Return or Yield"
    raised = [ast.unparse(n.exc) for n in ast.walk(node) if isinstance(n, ast.Raise) and n.exc]
    if any("NotImplemented" not in error for error in raised) and "Raises:" not in text:
        yield "no Raises"


def gaps_in_class(cls):
    text, known = ast.get_docstring(cls) or "", inherited(cls)
    if not text:
        yield cls, "no docstring"
    for member, following in zip(cls.body, [*cls.body[1:], None], strict=True):
        name = name_of(member)
        if name == "__init__":
            own = ast.get_docstring(member) or ""
            yield from ((member, gap) for gap in gaps_in_function(member, f"{text}\n{own}"))
        elif name.startswith("_") or name in known:
            continue
        elif isinstance(member, ast.FunctionDef):
            yield from ((member, g) for g in gaps_in_function(member, ast.get_docstring(member)))
        elif not (isinstance(following, ast.Expr) or describes(text, name)):
            yield member, "an attribute without a docstring, or an entry in its class's"


def gaps_in(tree):
    for node in tree.body:
        if name_of(node).startswith("_"):
            continue
        if isinstance(node, ast.FunctionDef):
            yield from ((node, gap) for gap in gaps_in_function(node, ast.get_docstring(node)))
        elif isinstance(node, ast.ClassDef):
            yield from gaps_in_class(node)


@pytest.mark.parametrize("path", modules(), ids=lambda path: str(path.relative_to(PACKAGE)))
def test_a_modules_public_names_are_documented(path):
    tree = modules()[path]
    gaps = [f"line {node.lineno}, {name_of(node)}: {gap}" for node, gap in gaps_in(tree)]
    assert ast.get_docstring(tree)
    assert not gaps, "\n".join(gaps)


def test_each_kind_of_gap_is_found():
    source = 'def f(x: int) -> int:\n    """Do it."""\n    raise ValueError\nclass A:\n    y: int'
    assert len(list(gaps_in(ast.parse(source)))) == 5
