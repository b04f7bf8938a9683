"""Renders the reference pages from the headers' comments and from the docstrings."""

import re
import textwrap

import interface
from interface import ROOT

_C_INTRODUCTION = """\
# C reference

`make record` writes this page from the comments in [include/bevel](../include/bevel).
`<bevel/bevel.h>` includes every header, and [Conventions](using.md#from-c) has a first program.

Signatures are shortened. `context` is a `bevel_context *`, any other parameter without a type is a
`const bevel_tensor *`, and a function returns `bevel_status` unless another type stands before it.
A function that returns a struct is its initialiser. It puts its arguments in the fields of their
names, sets the fields that are listed, and leaves the others 0 or NULL.
"""
_PYTHON_INTRODUCTION = """\
# Python reference

`make record` writes this page from the docstrings. [Conventions](using.md) has the rules that all
functions share: which arrays and types they take, `out=`, errors and threads.
"""
UNDOCUMENTED = "(undocumented)"

TORCH_HOOKS = {"extra_repr", "get_extra_state", "set_extra_state"}
_C_PIECE = re.compile(
    r"^/\*(?P<comment>.*?)\*/\n(?P<stands_alone>\n)?"
    r"|^(?P<constants>(?:\#define\ BEVEL_(?!API)\w+[\ (](?:\\\n|[^\n])*\n)+)"
    r"|^(?P<type>(?:typedef|enum)\ [^{;]*(?:\{.*?\}[\w\ ]*)?;)"
    r"|^(?:BEVEL_API|static\ inline)\ (?P<function>[^{;]*?)(?:;|\ \{(?P<body>.*?)^\})",
    re.M | re.S,
)


def _entry(title, text=""):
    return f"- **`{title}`**\n" + (f"\n{textwrap.indent(text, '  ')}\n" if text else "")


def _page(introduction, sections):
    """`sections` has the paragraphs under each title."""
    contents = ", ".join(f"[`{title}`](#{title.replace('.', '')})" for title in sections)
    parts = [introduction, contents + "\n"]
    for title, paragraphs in sections.items():
        parts += [f"## `{title}`\n", *paragraphs]
    return "\n".join(parts)


def _prose(comment):
    """A C comment as Markdown, in which its indented lines are code."""
    text = re.sub(r"^ \*( |$)", "", comment, flags=re.M).strip()
    runs = re.split(r"((?:^    .*\n?)+)", text, flags=re.M)
    runs[::2] = [re.sub(r"\*(?=\S)|(?<=\S)\*", r"\\*", run) for run in runs[::2]]
    return "\n\n".join(run.strip("\n") for run in runs if run.strip())


def _prototype(declaration):
    text = " ".join(declaration.split()).replace("( ", "(").removeprefix("bevel_status ")
    return re.sub(r"(?<=[( ])(const bevel_tensor \*|(?<=\()bevel_context \*(?=context))", "", text)


def _initial_values(body, interface_of_c):
    """What an initialiser's body sets, by the names of the fields."""
    if not (match := re.fullmatch(r"\s*(bevel_\w+) \w+ = \{(.*)\};\s*return \w+;\s*", body, re.S)):
        return ""
    fields = [key.partition(".")[2] for key in interface_of_c if key.startswith(f"{match[1]}.")]
    values = re.findall(r"(?:[^,({]|\(.*?\)|\{.*?\})+", " ".join(match[2].split()))
    return ", ".join(
        f"`.{field} = {value}`"
        for field, value in zip(fields, map(str.strip, values), strict=True)
        if field != "size"
        and not re.fullmatch(rf"(\(void \*\))?{field}|NULL|false|[{{0, }}]+", value)
    )


def _function(piece, comment, interface_of_c):
    if piece["body"] is None:
        return _entry(_prototype(piece["function"]), comment or UNDOCUMENTED)
    values = _initial_values(piece["body"], interface_of_c)
    text = f"{comment}\nSets {values}." if values else comment
    return _entry(_prototype(piece["function"]), text.strip())


def _header(path, interface_of_c):
    """A comment belongs to the declaration right below it, if there is one."""
    above = None
    for piece in _C_PIECE.finditer(path.read_text()):
        if piece["comment"]:
            text = _prose(piece["comment"])
            if section := re.fullmatch(r"---- (.*?) ----(.*)", text, re.S):
                yield f"### {section[1]}\n"
                text = section[2].strip("\n")
            if not (section or piece["stands_alone"] or piece.start() == 0):
                above = piece
                continue
            if text:
                yield text + "\n"
        elif piece["function"]:
            yield _function(piece, _prose(above["comment"]) if above else "", interface_of_c)
        else:
            yield f"```c\n{above[0] if above else ''}{piece[0].strip()}\n```\n"
        above = None


def render_c():
    folder, interface_of_c = ROOT / "include/bevel", interface.describe_c()
    headers = sorted(folder.glob("*.h"), key=lambda path: (path.stem != "core", path.stem))
    sections = {h.name: list(_header(h, interface_of_c)) for h in headers if h.stem != "bevel"}
    return _page(_C_INTRODUCTION, sections).replace("```\n\n```c\n", "\n")


def _docstring(member):
    return member.docstring.value.replace("``", "`") if member.docstring else UNDOCUMENTED


def _place(member):
    return member.filepath, member.lineno


def _call(name, function):
    parameters = re.sub(r"^\((self|cls)\b(, /)?(, )?", "(", interface.signature(function))
    result = str(function.returns).strip("'")
    says_nothing = result in ("None", "Any") or result.startswith("Iterator")
    return name + parameters + ("" if says_nothing else f" -> {result}")


def _class(name, cls, owners):
    """`owners` has the class under which each member was first shown, for its heirs to name."""
    members = {key: m for key, m in interface.public_members(cls) if key not in TORCH_HOOKS}
    initialiser, title = members.pop("__init__", None), f"class {name}"
    if "NamedTuple" in map(str, cls.bases):
        fields = [key if m.value is None else f"{key}={m.value}" for key, m in members.items()]
        title = f"named tuple {name}({', '.join(fields)})"
        members = {key: member for key, member in members.items() if member.docstring}
    elif initialiser and not any(p.name.startswith("_") for p in initialiser.parameters):
        title = _call(title, initialiser)

    entries, lists = [], {}
    for key, member in members.items():
        is_special = key.startswith("__") and key != "__call__"
        if (owner := owners.setdefault(member.canonical_path, name)) != name:
            lists.setdefault(f"As for `{owner}`", []).append(key)
        elif not member.docstring and (member.is_attribute or is_special):
            lists.setdefault("Attributes", []).append(key)
        elif member.is_attribute:
            entries.append(_entry(f".{key}", _docstring(member)))
        else:
            prefix = name if member.labels & {"classmethod", "staticmethod"} else ""
            entries.append(_entry(_call(f"{prefix}.{key}", member), _docstring(member)))
    lines = [f"{label}: `{'`, `'.join(keys)}`.\n" for label, keys in lists.items()]
    return _entry(title, "\n".join([_docstring(cls) + "\n", *lines, *entries]).rstrip())


def _module(module):
    """Classes come in the order of their sources, so bases first, and then the rest by name."""
    yield _docstring(module) + "\n"
    members, owners = dict(interface.public_members(module)), {}
    classes = [name for name, member in members.items() if member.is_class]
    for name in sorted(classes, key=lambda name: _place(members[name])):
        if module.parent is None:
            yield _entry(f"class {name}", f"The same as `{members[name].canonical_path}`.")
        else:
            yield _class(name, members[name], owners)
    for name, member in sorted(members.items()):
        if member.is_function or member.is_attribute:
            yield _entry(_call(name, member) if member.is_function else name, _docstring(member))


def render_python():
    modules = interface.public_modules()
    return _page(_PYTHON_INTRODUCTION, {module.path: list(_module(module)) for module in modules})


PAGES = {ROOT / "docs/reference_c.md": render_c, ROOT / "docs/reference_python.md": render_python}


def write():
    for path, render in PAGES.items():
        path.write_text(render())


if __name__ == "__main__":
    write()
