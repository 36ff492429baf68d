"""Holds the package to each release's interface. A break needs an upgrade step in CHANGELOG.md.

A release adds a copy of `public.txt` to `released/`, with the checksums of the samples that other tests open.
Those files are never edited.
"""

import ast
import hashlib
import re
from pathlib import Path

import pytest

from tests.test_public import interface

TESTS = Path(__file__).parent
HEADINGS = {"1a9113b": "0.1.0", "561f72d": "0.2.0"}
RELEASES = {
    "1a9113b": "487b68914d7780b485345bd5d43474c86e405daee37aaf076fdec47b43d2b5f6",
    "561f72d": "88526c90ffca7eab3bd88887a605d346579200a31ac5163aaaf1932a6b415dfa",
}
CALL = re.compile(r"(\S+  | *[\w.]+)(\(.*\))")

each_release = pytest.mark.parametrize("release", RELEASES)


def checksum(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def entries(text):
    """Each line under (its section, its class or command, its name), with its signature if it has one."""
    found, section, owner = {}, "", ""
    for line in filter(None, text.splitlines()):
        section = line if line.startswith("#") else section
        name, signature = call.groups() if (call := CALL.fullmatch(line)) else (line, None)
        owner = owner if line.startswith(" ") else name
        found[section, owner, name.strip()] = signature
    return found


def parameters(signature):
    """The positional parameters in order and then the others, each with its default."""
    given = ast.parse(f"def f{signature}: ...").body[0].args
    names = [each.arg for each in (*given.posonlyargs, *given.args)]
    defaults = [None] * (len(names) - len(given.defaults)) + given.defaults
    named = [*zip(names, defaults, strict=True)]
    named += zip([each.arg for each in given.kwonlyargs], given.kw_defaults, strict=True)
    stars = {star: "()" for star, each in (("*", given.vararg), ("**", given.kwarg)) if each}
    return names, {name: default and ast.unparse(default) for name, default in named} | stars


def accepts_the_same_calls(old, new):
    (old_order, old_defaults), (new_order, new_defaults) = parameters(old), parameters(new)
    kept = all(
        name in new_defaults and default in (None, new_defaults[name])
        for name, default in old_defaults.items()
    )
    optional = all(default for name, default in new_defaults.items() if name not in old_defaults)
    return kept and optional and new_order[: len(old_order)] == old_order


def breaks(released, current):
    old, new = entries(released), entries(current)
    broken = [key for key in old if key not in new]
    broken += [
        key for key in old if old[key] and key in new and not accepts_the_same_calls(old[key], new[key])
    ]
    commands = {owner for _, owner, _ in old}
    return broken + [key for key in new.keys() - old.keys() if key[1] in commands and "(required)" in key[2]]


def unlisted(broken, changelog, version):
    """A break is listed if an upgrade step of a later version names it as code, with its class or command."""
    later = changelog[: changelog.index(f"\n## {version}\n")]
    sections = re.findall(r"^### Upgrading\n(.*?)(?=^#|\Z)", later, re.MULTILINE | re.DOTALL)
    steps = [step for section in sections for step in section.split("\n- ")]
    named = [set(re.findall(r"[\w-]+", " ".join(re.findall(r"`(.+?)`", step)))) for step in steps]

    def words(owner, name):
        return {re.findall(r"[\w-]+", owner)[-1], re.findall(r"[\w-]+", name.split(" = ")[0])[-1]}

    return [key for key in broken if not any(words(*key[1:]) <= each for each in named)]


@each_release
def test_a_program_written_against_a_release_still_works(release):
    frozen = TESTS / "released" / f"{release}.txt"
    assert checksum(frozen) == RELEASES[release]
    broken = breaks(frozen.read_text(encoding="utf-8"), interface())
    changelog = (TESTS.parent / "CHANGELOG.md").read_text(encoding="utf-8")
    assert unlisted(broken, changelog, HEADINGS[release]) == []


@each_release
def test_the_stored_samples_of_a_release_are_unchanged(release):
    listed = (TESTS / "released" / f"{release}.samples.sha256").read_text().splitlines()
    sums = {name: value for value, name in map(str.split, listed)}
    assert sums
    assert {name: checksum(TESTS / "samples" / name) for name in sums} == sums


@pytest.mark.parametrize(
    ("old", "new", "broken"),
    [
        ("m.f(a, *, b=1)", "m.f(a, c=0, *, d=2, b=1)", False),
        ("m.f(a, *, b=1)", "m.f(a=None, *, b=1)", False),
        ("m.f(a, *, b=1)", "m.f(a, *, b=2)", True),
        ("m.f(a, *, b=1)", "m.f(a, *, c, b=1)", True),
        ("m.f(a, b=1)", "m.f(a, c=0, b=1)", True),
        ("m.f(a, b=1)", "m.f(a, *, b=1)", True),
        ("m.f(a, **rest)", "m.f(a)", True),
        ("m.f(a)", "m.g(a)", True),
        ("class m.A\n    x = 1\nclass m.B", "class m.A\nclass m.B\n    x = 1", True),
        ("run\n    --top = 5", "run\n    --json\n    --top = 5\nother\n    --out (required)", False),
        ("run\n    --top = 5", "run\n    --top = 3", True),
        ("run\n    --top = 5", "run\n    --top = 5\n    --out (required)", True),
    ],
)
def test_only_additions_pass(old, new, broken):
    assert bool(breaks(old, new)) == broken


@pytest.mark.parametrize(
    ("changelog", "is_listed"),
    [
        ("## 2\n### Upgrading\n\n- Other.\n- `run --top` is now 3. Pass 5.\n\n## 1\n", True),
        ("## 2\n`run --top` is now 3.\n### Upgrading\n\n- Other.\n\n## 1\n", False),
        ("## 2\n### Upgrading\n\n- `other --top` is now 3.\n- `run` is faster.\n\n## 1\n", False),
        ("## 2\n\n## 1\n### Upgrading\n\n- `run --top` is now 3.\n", False),
    ],
)
def test_a_break_passes_only_with_a_later_upgrade_step(changelog, is_listed):
    broken = breaks("run\n    --top = 5", "run\n    --top = 3")
    assert unlisted(broken, changelog, "1") == ([] if is_listed else broken)
