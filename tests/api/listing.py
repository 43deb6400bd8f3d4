"""plait's public names, signatures and flags. Run this file to write public.txt again."""

import ast
import enum
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import plait
from plait._ops.creation import Options

LIST = Path(__file__).with_name("public.txt")
HEADER = "# What later versions keep. To add to it, run `.venv/bin/python tests/api/listing.py`.\n"
PLAIT = Path(sys.executable).with_name("plait")

# The layers are promised under plait.nn alone, and the primitives change with the kernels.
NOT_PROMISED = ("plait.nn.modules", "plait.ops", "plait.distributed.launch")
# Programs get these from plait, and do not construct them.
MADE_BY_PLAIT = {
    "FunctionCtx", "MemoryReport", "PendingSave", "PlannedTensor", "StoredTensor", "TensorFile",
    "Transfer", "WorkerInfo", "sbp",
}  # fmt: skip
PROTOCOL = re.compile(r"__(?!new|init|\w+attr|dir|reduce|repr|[gs]etstate|getnewargs)[a-z_]+__")


def is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "plait"


def modules():
    """Those nearest the top come first, so that a class is listed under its usual name."""
    package = Path(plait.__file__).parent
    paths = sorted(each.relative_to(package.parent).parts for each in package.rglob("*.py"))
    names = [".".join(path).removesuffix(".py").removesuffix(".__init__") for path in paths]
    names = [name for name in names if "._" not in name and not name.startswith(NOT_PROMISED)]
    return [importlib.import_module(name) for name in sorted(names, key=lambda n: n.count("."))]


def exports_of(module):
    names = getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])
    return {name: getattr(module, name) for name in sorted(names)}


def members_of(cls):
    """Its attributes and protocols, with those that it inherits from plait's classes."""
    members = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        fields = dict.fromkeys(vars(base).get("__annotations__", ()))
        for name, value in (fields | dict(vars(base))).items():
            if name[0] != "_" or (PROTOCOL.fullmatch(name) and callable(value)):
                members[name] = getattr(value, "__func__", value)
    return dict(sorted(members.items()))


def is_native(function):
    return hasattr(function, "__nb_signature__")


def signature_of(function):
    """Without annotations, which may become more exact at any time."""
    if is_native(function):
        [definition] = ast.parse(f"def f{function.__doc__.splitlines()[0]}: ...").body
        for argument in ast.walk(definition.args):
            argument.annotation = None
        return f"({ast.unparse(definition.args)})"
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return re.sub(r"<function (\S+) at \w+>", r"\1", str(bare))


def shape_of(value):
    if not isinstance(value, type):
        return signature_of(value) if inspect.isroutine(value) or is_native(value) else ""
    if issubclass(value, BaseException):
        return "".join(f" < {b.__name__}" for b in value.__mro__[1:-3] if not is_ours(b))
    if issubclass(value, enum.Enum) or value.__name__ in MADE_BY_PLAIT:
        return ""
    maker = value.__new__ if issubclass(value, tuple) else value.__init__
    is_written = inspect.isfunction(maker) or is_native(maker)
    return re.sub(r"^\(\w+(, /)?(, )?", "(", signature_of(maker)) if is_written else ""


def public_names():
    """Each dotted name with its value, and the class that it is a member of or else None."""
    seen = set()
    for module in modules():
        yield module.__name__, module, None
        for name, value in exports_of(module).items():
            path = f"{module.__name__}.{name}"
            if not inspect.ismodule(value):
                yield path, value, None
            if isinstance(value, type) and value not in seen:
                seen.add(value)
                yield from ((f"{path}.{key}", one, value) for key, one in members_of(value).items())


def flags():
    def help_of(*command):
        return subprocess.check_output([PLAIT, *command, "--help"], text=True)

    for command in sorted(re.findall(r"^  (\w+)  ", help_of(), re.MULTILINE)):
        yield f"plait {command}"
        options = re.findall(r"^  (-\S.*?)(?:  |$)", help_of(command), re.MULTILINE)
        for flag in sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(options)))):
            yield f"plait {command} {flag}"


def lines(inherited):
    """The file leaves out what a class gets from a base that is listed itself."""
    names = list(public_names())
    classes = {value for _, value, _ in names if isinstance(value, type)}
    for path, value, owner in names:
        key = path.rpartition(".")[2]
        bases = [] if inherited or owner is None else classes.intersection(owner.__mro__[1:])
        if not any(getattr(base, key, path) is getattr(owner, key, path) for base in bases):
            parents = [] if not isinstance(value, type) else value.__mro__[1:]
            # Python calls a protocol's methods by position, so their names for arguments are free.
            yield path if key.startswith("__") else path + shape_of(value)
            yield from (f"{path} < {base.__name__}" for base in parents if base in classes)
    yield from (f"**options of a constructor: {key}" for key in Options.__annotations__)
    yield from flags()


if __name__ == "__main__":
    LIST.write_text(HEADER + "".join(f"{line}\n" for line in lines(inherited=False)))
