"""A Griffe extension that gives mkdocstrings plait's public names as they are at run time.

Many are made by C++ or derived from a table, so the source alone does not show them.
"""

# The tools of the site are not in .venv, where mypy runs.
# mypy: disable-error-code="import-not-found, misc"

import ast
import inspect
import re
import runpy
from pathlib import Path
from typing import Any

import griffe

listing = runpy.run_path(str(Path(__file__).parents[2] / "tests" / "api" / "listing.py"))


def docstring_of(value: Any) -> str:
    if isinstance(value, property) and listing["is_native"](value.fget):
        value = value.fget
    if listing["is_native"](value):
        return inspect.cleandoc(value.__nb_signature__[0][1] or "")
    return inspect.cleandoc(value.__doc__ or "")


def function_for(name: str, value: Any) -> Any:
    signature = listing["shape_of"](value)
    # A default such as `<object at 0x1>` is not Python, and is shown as an ellipsis.
    signature = re.sub(r"=<[^>]*>", "=...", signature)
    [definition] = ast.parse(f"def f{signature}: ...").body
    assert isinstance(definition, ast.FunctionDef)
    parameters = [
        griffe.Parameter(each, kind=kind, default=_text_of(default))
        for each, _, kind, default in griffe.get_parameters(definition.args)
    ]
    return griffe.Function(name, parameters=griffe.Parameters(*parameters))


def _text_of(default: ast.AST | str | None) -> str | None:
    return ast.unparse(default) if isinstance(default, ast.AST) else default


def described(name: str, value: Any) -> Any:
    """The Griffe object for a module, a class, a function or any other value."""
    text = docstring_of(value)
    if inspect.ismodule(value):
        result = griffe.Module(name, filepath=Path(value.__file__ or ""))
    elif isinstance(value, type):
        bases = [base.__name__ for base in value.__bases__ if base is not object]
        result = griffe.Class(name, bases=[base for base in bases if base[0] != "_"])
        if listing["shape_of"](value).startswith("("):
            maker = function_for("__init__", value)
            maker.parameters = griffe.Parameters(griffe.Parameter("self"), *maker.parameters)
            result.set_member("__init__", maker)
    elif inspect.isroutine(value) or listing["is_native"](value):
        result = function_for(name, value)
    else:
        result = griffe.Attribute(name)
        text = text if inspect.isdatadescriptor(value) else ""
    result.docstring = griffe.Docstring(text, parent=result) if text else None
    return result


def _takes_self(owner: type, name: str, function: Any) -> bool:
    """A function that doubles as a method has another name for its first argument."""
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
    return not is_static and any(each.name == "input" for each in list(function.parameters)[:1])


class PublicNames(griffe.Extension):
    def on_package(self, *, pkg: Any, **_: Any) -> None:
        names = list(listing["public_names"]())
        classes = {value for _, value, _ in names if isinstance(value, type)}
        first_paths: dict[int, str] = {}
        pkg.members.clear()
        pkg.imports.clear()
        for path, value, owner in names[1:]:
            name = path.rpartition(".")[2]
            if name[0] == "_":
                continue
            member = described(name, value)
            bases = classes.intersection(owner.__mro__[1:]) if owner else ()
            is_inherited = any(name in listing["members_of"](base) for base in bases)
            if is_inherited and not (member.docstring and name in vars(owner)):
                continue
            if owner and member.is_function and _takes_self(owner, name, member):
                next(iter(member.parameters)).name = "self"
            first = first_paths.setdefault(id(value), path)
            if first != path and member.docstring and "\n\n" in member.docstring.value:
                summary = member.docstring.value.partition("\n\n")[0]
                member.docstring.value = f"{summary} See [`{first}`][{first}]."
            pkg.set_member(path.partition(".")[2], member)
