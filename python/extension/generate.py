"""Writes the extension's glue and its stub from the declarations that parameters.h explains.

Usage: generate.py FOLDER SOURCE...
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MOST_POSITIONAL = 6  # the stub makes any further parameters keyword-only

DECLARATION = re.compile(
    r'^(BINDING|GROUP|READER)\("([^\n]*)"\)\s+([\w *]+?)\s*(\w+)\((call \*c.*?)\)\s*\{', re.M | re.S
)
PARAMETER = re.compile(r'(?:NAMED\("([^"]*)"\) )?(OPTIONAL )?(.*?) ?(\w+)$')
STUB_TEXT = re.compile(r'^STUB\(((?:\s*"[^\n]*")+)\)', re.M)

STUB_IMPORTS = """from collections.abc import Sequence
from typing import Any, TypeAlias

from bevel._arrays import Array, Device, DType, Handle
from bevel._regions import Extent
from bevel.quantized import QTensor
"""


@dataclass
class Declaration:
    marker: str
    annotation: str
    result: str
    name: str
    parameters: str

    @property
    def python_name(self) -> str:
        return self.name.removeprefix("py_")

    @property
    def reader(self) -> str:
        """The function that makes its result from a Python object."""
        return f"unpack_{self.name}" if self.marker == "GROUP" else self.name


@dataclass
class Parameter:
    name: str
    annotation: str
    is_optional: bool
    statements: str
    """C that reads it, into the variables that ``arguments`` names."""
    arguments: str


Readers = dict[str, Declaration]


def pointee(c_type: str, readers: Readers) -> Declaration:
    target = re.sub(r" ?(const )?\*$", "", c_type)
    for candidate in (target, target.removeprefix("const ")):
        if c_type.endswith("*") and candidate in readers:
            return readers[candidate]
    raise SystemExit(f"no READER or GROUP gives the type {c_type}")


def parameters_of(function: Declaration, readers: Readers) -> Iterator[Parameter]:
    texts = re.findall(r'(?:"[^"]*"|[^,"])+', function.parameters)[1:]
    fields = [PARAMETER.findall(text.strip())[0] for text in texts]
    counts = {f"{name}_count" for *_, name in fields} & {name for *_, name in fields}
    for i, (label, optional, c_type, name) in enumerate(f for f in fields if f[3] not in counts):
        is_list = f"{name}_count" in counts
        by_address = not is_list and c_type not in readers
        reader = pointee(c_type, readers) if is_list or by_address else readers[c_type]
        given, value = f"given[{i}]", f"value{i}"
        source = f"PyTuple_GetItem({given}, i)" if is_list else given
        read = f'{reader.reader}(c, {source}, "{label or name}")'
        if is_list:
            statements = (
                f"    const int64_t count{i} = call_count(c, {given});\n"
                f"    {reader.result} *{value} = call_allocate(c, count{i}, sizeof *{value});\n"
                f"    for (int64_t i = 0; i < count{i} && !c->failed; i++)\n"
                f"        {value}[i] = {read};\n"
            )
            annotation, argument = f"tuple[{reader.annotation}, ...]", f"{value}, count{i}"
        else:
            annotation, argument = reader.annotation, f"&{value}" if by_address else value
            if optional:
                read = f"{given} == Py_None ? ({reader.result}){{0}} : {read}"
                annotation, argument = (
                    f"{annotation} | None",
                    f"{given} == Py_None ? NULL : {argument}",
                )
            statements = f"    {reader.result} {value} = {read};\n"
        yield Parameter(name, annotation, bool(optional), statements, argument)


def invocation(function: Declaration, parameters: list[Parameter]) -> str:
    return f"{function.name}({', '.join(['c', *(p.arguments for p in parameters)])})"


def unpacker_head(group: Declaration) -> str:
    return f"static {group.result} {group.reader}(call *c, PyObject *tuple, const char *name)"


def unpacker(group: Declaration, parameters: list[Parameter]) -> str:
    return f"""{unpacker_head(group)} {{
    PyObject *given[{len(parameters)}];
    if (!call_unpack(c, tuple, name, {len(parameters)}, given))
        return ({group.result}){{0}};
{"".join(p.statements for p in parameters)}\
    return c->failed ? ({group.result}){{0}} : {invocation(group, parameters)};
}}
"""


def entry(binding: Declaration, parameters: list[Parameter]) -> str:
    names = ", ".join(f'"{p.name}"' for p in parameters) or "NULL"
    optional = ", ".join(str(int(p.is_optional)) for p in parameters) or "0"
    return f"""static PyObject *enter_{binding.name}(
    PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {{
    static signature expected = {{
        .count = {len(parameters)}, .is_optional = {{{optional}}}, .names = {{{names}}}}};
    PyObject *given[MOST_PARAMETERS];
    call frame, *c = &frame;
    if (!call_match(&expected, args, count, keywords, given))
        return NULL;
    call_begin(c);
{"".join(p.statements for p in parameters)}\
    if (!c->failed)
        {invocation(binding, parameters)};
    return call_finish(c);
}}
"""


def stub(binding: Declaration, parameters: list[Parameter]) -> str:
    texts = []
    for i, p in enumerate(parameters):
        has_default = all(later.is_optional for later in [p, *parameters[i:MOST_POSITIONAL]])
        texts += ["*"] * (i == MOST_POSITIONAL)
        texts.append(f"{p.name}: {p.annotation}{' = None' * has_default}")
    return f"def {binding.python_name}({', '.join(texts)}) -> {binding.annotation}: ..."


def generate(source: str) -> dict[str, list[str]]:
    """The lines of each file."""
    declarations = [
        Declaration(*(" ".join(part.split()) for part in parts))
        for parts in DECLARATION.findall(source)
    ]
    readers = {d.result: d for d in declarations if d.marker != "BINDING"}
    header = [f"{d.result} {d.name}({d.parameters});" for d in declarations]
    glue = ['#include "extension.h"\n']
    glue += [unpacker_head(d) + ";" for d in declarations if d.marker == "GROUP"]
    methods = []
    stubs = [STUB_IMPORTS, *re.findall(r'"(.*)"', "\n".join(STUB_TEXT.findall(source)))]
    for d in declarations:
        parameters = [] if d.marker == "READER" else list(parameters_of(d, readers))
        if d.marker == "GROUP":
            glue.append(unpacker(d, parameters))
            fields = "".join(f"    {p.annotation},  # {p.name}\n" for p in parameters)
            stubs.append(f"{d.annotation}: TypeAlias = tuple[\n{fields}]")
        elif d.marker == "BINDING":
            glue.append(entry(d, parameters))
            methods.append(
                f'    {{"{d.python_name}", (PyCFunction)(void (*)(void))enter_{d.name},'
                " METH_FASTCALL | METH_KEYWORDS, NULL},"
            )
            stubs.append(stub(d, parameters))
    glue += ["PyMethodDef binding_methods[] = {", *methods, "    {0}};"]
    return {
        "declared.h": header,
        "glue.c": glue,
        "stubs/bevel/_native.pyi": stubs,
        "stubs/bevel/__init__.pyi": [],  # or mypy would prefer an installed package's stub
    }


def main(folder: str, *sources: str) -> None:
    for name, lines in generate("".join(Path(path).read_text("utf-8") for path in sources)).items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
