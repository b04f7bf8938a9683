"""Describes the C and Python interfaces as {name: description}, and compares such descriptions."""

import ast
import json
import re
import subprocess
import tempfile
from pathlib import Path

import griffe

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

# Nobody calls these by name, and a class does without them. Other special methods are recorded.
_HOOKS = {"__repr__", "__setattr__", "__deepcopy__", "__getstate__", "__setstate__", "__reduce__"}


def output_of(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def _children(node, kind):
    return [child for child in node.get("inner", []) if child.get("kind") == kind]


def _type(node):
    return node["type"]["qualType"].replace("_Bool", "bool")  # Clang's versions spell it either way


def _struct(node):
    name, fields = node["name"], _children(node, "FieldDecl")
    if fields[0]["name"] == "size" and _type(fields[0]) == "size_t":
        yield name, "struct that may grow at its end", None
    else:
        yield name, f"struct of {len(fields)} fields in %lld bytes", f"sizeof({name})"
    for position, field in enumerate(fields):
        offset = f"offsetof({name}, {field['name']})"
        yield f"{name}.{field['name']}", f"field {position} at %lld, {_type(field)}", offset


def _declarations(unit):
    """Each one's name, its description, and the C expression of the number in that, if any."""
    for node in _children(unit, "FunctionDecl"):
        kind = "inline" if node.get("inline") else "exported"
        yield node["name"], f"{kind} {_type(node)}", None
    for node in _children(unit, "TypedefDecl"):
        yield f"typedef {node['name']}", _type(node), None
    for node in _children(unit, "RecordDecl"):
        if node.get("completeDefinition") and node.get("name", "").startswith("bevel_"):
            yield from _struct(node)
    for node in _children(unit, "EnumDecl"):
        for constant in _children(node, "EnumConstantDecl"):
            yield constant["name"], "%lld", constant["name"]


def describe_c(include=ROOT / "include"):
    """Clang reads the headers, and a program that includes them prints the numbers."""
    source = "".join(f'#include "{header}"\n' for header in sorted(include.glob("bevel/*.h")))
    clang = "clang", "-std=c11", f"-I{include}", "-x", "c", "-"
    unit = json.loads(output_of(*clang, "-fsyntax-only", "-Xclang", "-ast-dump=json", input=source))
    entries = [entry for entry in _declarations(unit) if "bevel_" in entry[0].lower()]
    macros = output_of(*clang, "-E", "-dM", input=source)
    for name, text in re.findall(r"^#define (BEVEL_\w+) (.+)", macros, re.M):
        entries.append((name, "macro" if name == "BEVEL_VERSION" else f"macro {text}", None))

    calls = "".join(
        f'printf("{text}\\n", (long long)({number}));' for _, text, number in entries if number
    )
    with tempfile.TemporaryDirectory() as folder:
        program = f"{source}#include <stdio.h>\nint main(void) {{{calls}}}"
        output_of(*clang, "-o", f"{folder}/numbers", input=program)
        printed = iter(output_of(f"{folder}/numbers").splitlines())
    return {name: next(printed) if number else text for name, text, number in entries}


def signature(function):
    kinds, words = griffe.ParameterKind, []
    previous = None
    for parameter in function.parameters:
        if previous is kinds.positional_only and parameter.kind is not previous:
            words.append("/")
        if parameter.kind is kinds.keyword_only and not any(w.startswith("*") for w in words):
            words.append("*")
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
        default = "" if stars or parameter.default is None else f"={parameter.default}"
        words.append(stars + parameter.name + default)
        previous = parameter.kind
    return f"({', '.join(words + ['/'] * (previous is kinds.positional_only))})"


class _AttributesOfSelf(griffe.Extension):
    """Griffe alone misses those of `self.a, self.b = ...`."""

    def on_class_members(self, *, node, cls, **_):
        for x in ast.walk(node):
            is_store = isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store)
            if is_store and getattr(x.value, "id", None) == "self" and x.attr not in cls.members:
                cls.set_member(x.attr, griffe.Attribute(x.attr))


def _is_public(name, member):
    if name == "__init__" and "dataclass" in member.parent.labels:
        return False  # results, which only the package makes, so that they may gain fields
    if name.startswith("_"):
        return name.startswith("__") and member.is_function and name not in _HOOKS
    return member.is_public


def public_members(owner):
    for name, member in owner.all_members.items():
        is_foreign = member.is_alias and not member.target_path.startswith("bevel.")
        if not is_foreign and _is_public(name, member):
            yield name, member


def _members(owner, path):
    for name, member in public_members(owner):
        if member.is_function:
            binding = sorted(member.labels & {"classmethod", "staticmethod"})
            yield f"{path}.{name}", " ".join([*binding, "def"]) + signature(member)
        elif member.is_attribute:
            yield f"{path}.{name}", "attribute"
        else:
            kind = member.kind.value
            if member.is_class and "NamedTuple" in map(str, member.bases):
                fields = [
                    key for key, m in member.members.items() if "instance-attribute" in m.labels
                ]
                kind = f"tuple of {', '.join(fields)}"
            yield f"{path}.{name}", kind
            yield from _members(member, f"{path}.{name}")


def public_modules(folder=ROOT / "python"):
    """Griffe reads the sources and the extension's stubs, so nothing is imported."""
    options = {"allow_inspection": False, "resolve_aliases": True, "resolve_external": False}
    griffe.stdlib_decorators["bevel._locks.cached_property"] = {"cached", "property"}
    extensions = griffe.load_extensions(_AttributesOfSelf)
    package = griffe.load("bevel", search_paths=[folder], extensions=extensions, **options)
    # Not by __all__, which lacks bevel.torch.
    return [package, *(m for name, m in sorted(package.modules.items()) if name[0] != "_")]


def describe_python(folder=ROOT / "python"):
    package, *modules = public_modules(folder)
    description = dict(_members(package, "bevel"))
    for module in modules:
        description |= {module.path: "module", **dict(_members(module, module.path))}
    return description


INTERFACES = {HERE / "c.txt": describe_c, HERE / "python.txt": describe_python}


def read(path):
    return dict(line.split(": ", 1) for line in path.read_text().splitlines())


def write(path, description):
    path.write_text("".join(f"{name}: {text}\n" for name, text in sorted(description.items())))


def _still_serves(old, new):
    (old_kind, _, old_rest), (new_kind, _, new_rest) = old.partition("def("), new.partition("def(")
    if not old_rest or not new_rest or old_kind != new_kind:
        return old == new
    modules = [griffe.visit("m", Path(), f"def f({rest}: ...") for rest in (old_rest, new_rest)]
    return not list(griffe.find_breaking_changes(*modules))


def breaks(recorded, present):
    """What would stop a caller of the recorded interface, a line for each."""
    return [
        f"{name}: was {old}, is {present.get(name, 'gone')}"
        for name, old in recorded.items()
        if present.get(name) != old and not _still_serves(old, present.get(name, ""))
    ]
