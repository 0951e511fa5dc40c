"""Public names as lines of text, and whether the calls that fitted one list still fit another."""

import ast
import importlib
import inspect


def signature(function):
    found = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=plain, return_annotation=found.empty))


def public_names(modules):
    """One line for each name in the modules' ``__all__``, and for each member of their classes."""
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            obj, label = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(obj):
                yield label + (signature(obj) if inspect.isfunction(obj) else "")
                continue
            yield label + ("" if issubclass(obj, Exception) else signature(obj))
            own = {
                k for base in obj.__mro__ if base.__module__.startswith("bnn") for k in vars(base)
            }
            for member in sorted(k for k in own if not k.startswith(("_", "test_"))):
                value = getattr(obj, member)
                yield f"{label}.{member}" + (
                    signature(value) if inspect.isfunction(value) or inspect.ismethod(value) else ""
                )


def _parameters(text):
    """The parameters by position, those by keyword, the stars, and the defaults as source."""
    found = ast.parse(f"def f({text}: pass").body[0].args
    by_position = [p.arg for p in (*found.posonlyargs, *found.args)]
    by_keyword = [p.arg for p in (*found.args, *found.kwonlyargs)]
    pairs = [
        *zip(reversed(by_position), reversed(found.defaults), strict=False),
        *zip((p.arg for p in found.kwonlyargs), found.kw_defaults, strict=True),
    ]
    defaults = {name: ast.unparse(value) for name, value in pairs if value is not None}
    stars = {star for star, p in (("*args", found.vararg), ("**kwargs", found.kwarg)) if p}
    return by_position, by_keyword, stars, defaults


def _changes(old, new):
    by_position, by_keyword, stars, defaults = _parameters(old)
    now_by_position, now_by_keyword, now_stars, now_defaults = _parameters(new)
    if now_by_position[: len(by_position)] != by_position:
        yield f"the positional parameters were {by_position}, and are {now_by_position}"
    for name in sorted({*by_keyword, *stars} - {*now_by_keyword, *now_stars}):
        yield f"{name} is gone"
    for name, default in defaults.items():
        if now_defaults.get(name) != default:
            yield f"the default of {name} was {default}, and is {now_defaults.get(name, 'gone')}"
    added = {*now_by_position, *now_by_keyword} - {*by_position, *by_keyword}
    for name in sorted(added - set(now_defaults)):
        yield f"the new parameter {name} has no default"


def broken_promises(old_lines, new_lines):
    """A sentence for each way in which a program written for `old_lines` could now fail."""
    now = dict(line.partition("(")[::2] for line in new_lines)
    found = []
    for name, _, old in (line.partition("(") for line in old_lines):
        if name not in now:
            found.append(f"{name} is gone")
        elif old and not now[name]:
            found.append(f"{name} is no longer a function")
        elif old and old != now[name]:
            found += [f"{name}: {change}" for change in _changes(old, now[name])]
    return found
