"""Holds the public interface to `public.txt` and the manual. To update them: python tests/test_public.py"""

import dataclasses
import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path

import pydantic
import typer

import skipscope
from skipscope.cli.app import build
from skipscope.codes import all_codes
from skipscope.models.registry import FAMILIES
from skipscope.runs.recipe import PRESETS

SNAPSHOT = Path(__file__).with_name("public.txt")
PAGE = Path(__file__).parents[1] / "docs" / "api.md"
PACKAGES = (skipscope, skipscope.data, skipscope.models, skipscope.detection)

OPERATORS = {"__getitem__", "__contains__", "__iter__", "__len__", "__add__", "__sub__", "__mul__", "__neg__"}
ONLY = {"Signal": {"shape", "apply", "scale_variance", *OPERATORS}}
PRIVATE = {
    "Loaded": {"inferred", "source"},
    "Run": {"manifest"},
    "Watch": {"__init__"},
    "Data": {"imagenet_indices", "may_be_regression"},
    "Tensors": {"fitted"},
    "ImageFiles": {"fitted", "augment", "preprocessing"},
    "Coco": {"scenes", "fingerprint"},
}


def exported(package):
    found = {name: getattr(package, name) for name in sorted(package.__all__)}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def signature(function):
    """Without annotations, which each version of Python spells in its own way."""
    empty = inspect.Parameter.empty
    bare = [each.replace(annotation=empty) for each in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature([each for each in bare if each.name != "self"]))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def members(kind):
    if dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind):
            yield field.name, "" if field.default is dataclasses.MISSING else f" = {field.default!r}"
    elif issubclass(kind, pydantic.BaseModel):
        yield from ((name, f" = {field.default!r}") for name, field in kind.model_fields.items())
    for name, member in inspect.getmembers_static(kind):
        function = member.fget if isinstance(member, property) else member
        function = member.func if isinstance(member, cached_property) else function
        own = inspect.isfunction(function) and function.__module__.startswith("skipscope.")
        constructor = name == "__init__" and not dataclasses.is_dataclass(kind)
        if own and (constructor or name in OPERATORS or not name.startswith("_")):
            yield name, signature(function) if function is member else ""


def public_members(name, kind):
    found = dict(members(kind))
    return {
        each: found[each]
        for each in found
        if each in ONLY.get(name, found) and each not in PRIVATE.get(name, ())
    }


def names():
    for package in PACKAGES:
        for name, value in exported(package).items():
            if not inspect.isclass(value):
                yield f"{package.__name__}.{name}{signature(value)}"
                continue
            bases = [base.__name__ for base in value.__bases__] if issubclass(value, Exception) else ()
            yield f"class {package.__name__}.{name}" + (f"({', '.join(bases)})" if bases else "")
            yield from (f"    {member}{detail}" for member, detail in public_members(name, value).items())


def reference():
    """The manual's list of signatures."""
    functions, classes = [], []
    for package in PACKAGES:
        for name, value in exported(package).items():
            path = f"{package.__name__}.{name}"
            if not inspect.isclass(value):
                returned = inspect.signature(value).return_annotation
                result = getattr(returned, "__name__", returned) if isinstance(returned, type | str) else None
                functions.append(f"{path}{signature(value)}" + (f" -> {result}" if result else ""))
            elif not issubclass(value, Exception):
                found = public_members(name, value)
                start = path + found.pop("__init__", "")
                rest = [
                    each + detail * detail.startswith("(") for each, detail in found.items() if each[0] != "_"
                ]
                classes.append(f"{start}: {', '.join(rest)}" if rest else start)
    functions, classes = (
        "\n".join(textwrap.fill(line, 110, subsequent_indent="    ") for line in each)
        for each in (functions, classes)
    )
    return (
        f"## Functions\n\n```\n{functions}\n```\n\n## Classes\n\n"
        f"Each class is followed by its fields and methods.\n\n```\n{classes}\n```\n"
    )


def commands(command, words):
    yield words
    for each in command.params:
        option = each.param_type_name == "option"
        parts = [", ".join(each.opts + each.secondary_opts) if option else each.name.upper()]
        parts += ["(repeatable)"] * (each.multiple or each.nargs < 0)
        if each.required:
            parts.append("(required)")
        elif each.default is not None and each.default is not False:
            parts.append(f"= {each.default}")
        yield "    " + " ".join(parts)
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from commands(inner, f"{words} {name}")


def interface():
    built_in = [family for family in FAMILIES if family.factory.__module__.startswith("skipscope.")]
    sections = {
        "Names": names(),
        "Commands": commands(typer.main.get_command(build()), "skipscope"),
        "Models": sorted(f"{family.pattern}  {signature(family.factory)}" for family in built_in),
        "Presets": sorted(PRESETS),
        "Findings": sorted(all_codes()),
    }
    return "\n\n".join("\n".join([f"# {title}", *lines]) for title, lines in sections.items()) + "\n"


def test_the_interface_is_the_promised_one():
    """A new finding needs no edit here."""
    (now, codes), (promised, promised_codes) = (
        each.split("# Findings") for each in (interface(), SNAPSHOT.read_text(encoding="utf-8"))
    )
    assert now.splitlines() == promised.splitlines(), __doc__
    assert set(codes.split()) >= set(promised_codes.split())


def test_the_manual_has_every_signature():
    assert PAGE.read_text(encoding="utf-8").endswith(reference()), __doc__


if __name__ == "__main__":
    SNAPSHOT.write_text(interface(), encoding="utf-8")
    PAGE.write_text(
        PAGE.read_text(encoding="utf-8").partition("## Functions")[0] + reference(), encoding="utf-8"
    )
