"""Keep secrets out of config.json, wandb and the copies in source/.

A string is a secret if it is bound to a name such as `api_key`, at any depth, or if it has a credential's syntax.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from typing import Any

from files import compute_hash

SECRET_NAME = re.compile(
    r"(.*[_\-. ])?((api)?keys?|secrets?|passw(or)?d|token|auth|authorization|credentials?)(_?\d+)?", re.IGNORECASE
)
CREDENTIAL = re.compile(
    r"""
      \b(?:sk-|hf_|ghp_|github_pat_|wandb_v1_)[\w-]{20,}  # well-known API key prefixes
    | (?<=Bearer\ )[\w.~+/=-]{8,}                         # an HTTP Authorization header
    | (?<=://)[^\s/@:"']*:[^\s/@"']+(?=@)                 # user:password in a URL
    | (?:(?<=[?&_]key=)|(?<=[?&_]token=))[\w.~%+-]{8,}    # a URL's query parameter
    """,
    re.VERBOSE,
)
HIDDEN_VALUE = re.compile(r"hidden@[0-9a-f]{8}")
MIN_SEARCH_LENGTH = 12  # a shorter secret is hidden only where it is bound, since it may also be an ordinary word


def is_secret_name(name: Any) -> bool:
    if not isinstance(name, str):
        return False
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return SECRET_NAME.fullmatch(snake_case) is not None


def hide_secret(secret: str) -> str:
    """Return a placeholder with a short hash, so that a changed value is still detected."""
    if not secret or HIDDEN_VALUE.fullmatch(secret):
        return secret
    return f"hidden@{compute_hash(secret)[:8]}"


def redact_text(text: str, known_secrets: Iterable[str] = ()) -> str:
    for secret in sorted(known_secrets, key=len, reverse=True):
        if len(secret) >= MIN_SEARCH_LENGTH:
            text = text.replace(secret, hide_secret(secret))
    return CREDENTIAL.sub(lambda match: hide_secret(match[0]), text)


def redact_value(value: Any, is_secret: bool = False) -> Any:
    """Hide the secrets in a JSON value. `is_secret` is true below a key with a secret's name."""
    if isinstance(value, dict):
        return {redact_text(key): redact_value(item, is_secret or is_secret_name(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_value(item, is_secret) for item in value]
    if not isinstance(value, str):
        return value
    if is_secret:
        return hide_secret(value)
    return redact_text(value)


def redact_source(source: str) -> str:
    """Hide the secrets in Python source, and leave the rest of its text as it is."""
    literals = find_secret_literals(ast.parse(source))
    lines = source.encode().splitlines(keepends=True)  # ast columns are UTF-8 byte offsets
    for literal in sorted(literals, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        first_index = literal.lineno - 1
        last_index = (literal.end_lineno or literal.lineno) - 1
        placeholder = f'"{hide_secret(get_literal_text(literal))}"'.encode()
        line = lines[first_index][: literal.col_offset] + placeholder + lines[last_index][literal.end_col_offset :]
        lines[first_index : last_index + 1] = [line]
    return redact_text(b"".join(lines).decode(), map(get_literal_text, literals))


def get_literal_text(literal: ast.expr) -> str:
    if isinstance(literal, ast.Constant) and isinstance(literal.value, str):
        return literal.value
    return ast.unparse(literal)


def find_secret_literals(tree: ast.Module) -> set[ast.expr]:
    bindings = [binding for node in ast.walk(tree) for binding in iter_bindings(node)]
    # In `Client(api_key=_k)`, the literal is where `_k` is assigned.
    aliases = {value.id for name, value in bindings if is_secret_name(name) and isinstance(value, ast.Name)}
    literals: set[ast.expr] = set()
    for name, value in bindings:
        if is_secret_name(name) or name in aliases:
            literals.update(iter_string_literals(value))
    return literals


def iter_bindings(node: ast.AST) -> Iterator[tuple[Any, ast.expr]]:
    """Yield (name, value) for each value to which `node` gives a name."""
    match node:
        case ast.Assign(targets=targets, value=value):
            for target in targets:
                yield from iter_assignments(target, value)
        case ast.AnnAssign(target=target, value=ast.expr() as value):
            yield from iter_assignments(target, value)
        case ast.keyword(arg=name, value=value):
            yield name, value
        case ast.Dict(keys=keys, values=values):
            for key, value in zip(keys, values, strict=True):
                yield getattr(key, "value", None), value
        case ast.Call(args=[ast.Constant(value=name), value]):  # as in os.environ.setdefault("API_KEY", "...")
            yield name, value
        case ast.arguments():
            positional = [*node.posonlyargs, *node.args]
            for parameter, default in zip(reversed(positional), reversed(node.defaults), strict=False):
                yield parameter.arg, default
            for parameter, keyword_default in zip(node.kwonlyargs, node.kw_defaults, strict=True):
                if keyword_default:
                    yield parameter.arg, keyword_default


def iter_assignments(target: ast.expr, value: ast.expr) -> Iterator[tuple[Any, ast.expr]]:
    match target:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            yield name, value
        case ast.Subscript(slice=ast.Constant(value=key)):
            yield key, value
        case ast.Tuple(elts=targets) if isinstance(value, ast.Tuple):
            for item_target, item_value in zip(targets, value.elts, strict=False):
                yield from iter_assignments(item_target, item_value)


def iter_string_literals(node: ast.AST) -> Iterator[ast.expr]:
    """Yield the literals that may become part of the expression's value."""
    match node:
        case ast.Lambda() | ast.Subscript():  # a sort key, or a lookup such as os.environ["API_KEY"]
            return
        case ast.JoinedStr():
            yield node
        case ast.Constant(value=str() | bytes() as text):
            is_environment_variable = text.isupper() and is_secret_name(text)
            if text and not is_environment_variable:
                yield node
        case _:
            for child in ast.iter_child_nodes(node):
                yield from iter_string_literals(child)
