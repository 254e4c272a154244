"""Describes Python objects, a line for each name.

Signatures are taken from the source, because each version of Python and torch prints them in its own way.
"""

import ast
import importlib
import inspect
import re
import sys
import types
import typing
from copy import deepcopy
from enum import Enum
from functools import cache

from pydantic import BaseModel

_PLAIN = bool, int, float, str, type(None)
_TELLING_DECORATORS = {
    "abstractmethod",
    "classmethod",
    "contextmanager",
    "staticmethod",
    "property",
    "overload",
}
_MACHINERY = {"model_config", "__post_init__", "__pydantic_config__", "__slots__"}
# In a class's docstring, this starts a list of the members that are no part of the surface.
_INTERNAL = "Internal, and free to change:"


def describe_module(module, known):
    """`known` holds the classes and functions that already have a description, each with its name."""
    for name in sorted(module.__all__):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield f"{path}: module"
        elif not _is_defined_here(value):
            yield f"{path} = {_show_value(module, name)}"
        elif (first := known.setdefault(value, path)) != path:
            yield f"{path} = {first}"
        elif inspect.isclass(value):
            yield from _describe_class(path, value)
        else:
            yield from describe_function(path, value)


def describe_function(path, function):
    module = sys.modules[function.__module__]
    return [path + _show_signature(node, module) for node in _definitions(module, function.__name__)]


def describe_fields(prefix, model):
    """Of a pydantic model, and of those within it."""
    for name, field in sorted(model.model_fields.items()):
        default = field.default_factory.__name__ + "()" if field.default_factory else repr(field.default)
        default = "(computed)" if default.startswith(("_", "<lambda>")) else default
        yield f"{prefix}{name}: {_show_type(field.annotation)}" + (
            "" if field.is_required() else f" = {default}"
        )
        for inner in _models_in(field.annotation):
            yield from describe_fields(f"{prefix}{name}.", inner)


def _describe_class(path, cls):
    owners = [each for each in cls.__mro__ if _is_defined_here(each)]
    nodes = {owner: _definitions(sys.modules[owner.__module__], owner.__name__)[0] for owner in owners}
    bases = [each.__name__ for each in cls.__mro__[1:] if each in (ValueError, Exception, Enum, tuple, dict)]
    bases = [each.__name__ for each in owners[1:] if _is_exported(each)] + bases
    marks = [ast.unparse(each) for each in nodes[cls].decorator_list]
    yield " ".join([f"{path}: class{_in_brackets(bases)}", *(f"@{mark}" for mark in marks)])

    members = {}
    for owner in reversed(owners):
        if owner is cls or not _is_exported(owner):
            members |= _describe_members(nodes[owner], sys.modules[owner.__module__])
    notes = " ".join((each.__doc__ or "").partition(_INTERNAL)[2] for each in owners)
    hidden = {*_MACHINERY, *re.findall(r"`(\w+)`", notes)}
    places = {
        name: f" (argument {place})" for place, name in enumerate(getattr(cls, "__match_args__", ()), 1)
    }
    if issubclass(cls, BaseModel):
        hidden |= cls.model_fields.keys()
        yield from describe_fields(f"{path}.", cls)
    for name in sorted(filter(_is_public, members.keys() - hidden)):
        yield from (f"{path}.{name}{text}{places.get(name, '')}" for text in members[name])


def _describe_members(node, module):
    members = {}
    for each in node.body:
        if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef) and not _is_for_pytest(each):
            members.setdefault(each.name, []).append(_show_signature(each, module))
            if each.name == "__init__":
                members |= {name: [""] for name in _attributes_set_in(each) - members.keys()}
        elif isinstance(each, ast.AnnAssign):
            default = f" = {_show(each.value, module)}" if each.value else ""
            members[each.target.id] = [f": {_show(each.annotation, module)}{default}"]
        elif isinstance(each, ast.Assign):
            members |= {name: [f" = {_show(value, module)}"] for name, value in _assigned(each).items()}
    return members


def _attributes_set_in(function):
    stored = (each for each in ast.walk(function) if isinstance(getattr(each, "ctx", None), ast.Store))
    return {each.attr for each in stored if ast.unparse(each) == f"self.{getattr(each, 'attr', '')}"}


def _show_signature(node, module):
    arguments = re.sub(r"^(self|cls)\b(, )?", "", _show(node.args, module))
    result = f" -> {_show(node.returns, module)}" if node.returns else ""
    decorators = [ast.unparse(each).removeprefix("cached_") for each in node.decorator_list]
    marks = [each for each in decorators if each in _TELLING_DECORATORS or each.startswith("hookspec")]
    marks += ["async"] if isinstance(node, ast.AsyncFunctionDef) else []
    return f"({arguments}){result}" + "".join(f" @{mark}" for mark in marks)


def _show_value(module, name):
    value = getattr(module, name)
    if isinstance(value, frozenset | set):
        return f"{{{', '.join(sorted(map(repr, value)))}}}"
    if isinstance(value, _PLAIN):
        return repr(value)
    for node in ast.walk(_parse(module)):
        if isinstance(node, ast.ImportFrom) and name in [each.name for each in node.names]:
            return _show_value(importlib.import_module(node.module), name)
        if isinstance(node, ast.Assign | ast.AnnAssign) and name in (assigned := _assigned(node)):
            is_alias = isinstance(source := assigned[name], ast.Name)
            return _show_value(module, source.id) if is_alias else _show(source, module)
    raise LookupError(f"{module.__name__} neither assigns nor imports {name}")


def _show(node, module):
    """With the values of constants and of literal types in place of their names, and without validators."""

    class Resolver(ast.NodeTransformer):
        def visit_Name(self, name):
            value = vars(module).get(name.id, name)
            if isinstance(value, _PLAIN) and name.id.isupper():
                return ast.Constant(value)
            return ast.Name(_show_type(value)) if _is_literal(value) else name

        def visit_Subscript(self, node):
            is_annotated = ast.unparse(node.value) == "Annotated"
            return self.visit(node.slice.elts[0]) if is_annotated else self.generic_visit(node)

    return ast.unparse(Resolver().visit(deepcopy(node)))


def _show_type(annotation):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _show_type(arguments[0])
    # typing caches these without regard to their order.
    if origin is typing.Literal:
        return " | ".join(sorted(map(repr, arguments)))
    if origin in (typing.Union, types.UnionType):
        return " | ".join(sorted(map(_show_type, arguments), key=lambda text: (text == "None", text)))
    if arguments:
        return f"{origin.__name__}[{', '.join(map(_show_type, arguments))}]"
    return "None" if annotation is type(None) else getattr(annotation, "__name__", "...")


def _models_in(annotation):
    if arguments := typing.get_args(annotation):
        return [model for each in arguments for model in _models_in(each)]
    return [annotation] if inspect.isclass(annotation) and issubclass(annotation, BaseModel) else []


def _assigned(node):
    target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
    if not isinstance(target, ast.Tuple):
        return {ast.unparse(target): node.value}
    values = node.value.elts if isinstance(node.value, ast.Tuple) else [node.value] * len(target.elts)
    return dict(zip(map(ast.unparse, target.elts), values, strict=True))


def _definitions(module, name):
    return [node for node in _parse(module).body if getattr(node, "name", None) == name]


@cache
def _parse(module):
    return ast.parse(inspect.getsource(module))


def _in_brackets(names):
    return f"({', '.join(names)})" if names else ""


def _is_defined_here(value):
    is_definition = type(value) is not types.GenericAlias and (
        inspect.isclass(value) or inspect.isroutine(value)
    )
    return is_definition and value.__module__.partition(".")[0] == "engine"


def _is_exported(cls):
    """If so, its subclasses need not repeat its members."""
    homes = (sys.modules[name] for name in ("engine", "engine.plugin", cls.__module__))
    return any(cls.__name__ in getattr(home, "__all__", ()) for home in homes)


def _is_for_pytest(node):
    """The conformance kit's checks may change, as long as a sound format passes them."""
    return node.name.startswith("test_") or any(
        "fixture" in ast.unparse(each) for each in node.decorator_list
    )


def _is_literal(value):
    origin = typing.get_origin(value)
    return origin is typing.Literal or (origin is typing.Union and all(map(_is_literal, value.__args__)))


def _is_public(name):
    return not name.startswith("_") or name.endswith("__")
