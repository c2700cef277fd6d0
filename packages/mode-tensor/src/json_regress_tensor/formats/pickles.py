"""Reading a pickle as data, so that nothing in it is imported, called or run.

A pickle builds an object by naming a function and its arguments. Here every name gives a new subclass of
`Call`, which only writes down what it was given. The pickle of `collections.OrderedDict(a=1)` loads as

    Call(name="collections.OrderedDict", args=(), entries={"a": 1})

and a pickle that asks for `os.system("...")` loads as a `Call` in the same way. The caller then decides
which calls it understands.
"""

import pickle
from collections.abc import Iterable
from typing import IO, Any, ClassVar, Self


class Call:
    """A call that a pickle asked for. The class itself stands for a name that was not called."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        call = super().__new__(cls)
        call.args, call.state, call.entries, call.elements = args, None, keywords, []
        return call

    # The unpickler fills the result of a call through these methods.

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)

    def append(self, element: Any) -> None:
        self.elements.append(element)


class Reference:
    """A persistent id: something that is stored outside the pickle, as torch stores a tensor's values."""

    def __init__(self, identifier: Any) -> None:
        self.identifier = identifier


# The unpickler in C sizes a table by a number in the file, so one damaged byte could take gigabytes.
class InertUnpickler(pickle._Unpickler):
    """Loads one pickle of any protocol from a stream, and leaves the stream just after it."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="utf-8")
        self.names: dict[str, type[Call]] = {}
        self.references: list[Reference] = []

    def find_class(self, module: str, name: str) -> type[Call]:
        # Protocol 2 uses the name that the module had in Python 2.
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full_name not in self.names:
            self.names[full_name] = named(full_name)
        return self.names[full_name]

    def persistent_load(self, identifier: Any) -> Reference:
        self.references.append(Reference(identifier))
        return self.references[-1]

    def get_extension(self, code: int) -> None:
        # Python would answer from a cache of real objects, without asking `find_class`.
        raise pickle.UnpicklingError("it uses the extension registry")


def pickled(value: Any) -> bytes:
    """The opcodes that build a value: numbers, text, containers, and what `InertUnpickler` gives.

    `pickle.dumps` cannot be used, since it imports each name that it writes.
    """
    if isinstance(value, Reference):
        return pickled(value.identifier) + pickle.BINPERSID
    if isinstance(value, type) and issubclass(value, Call):
        module, _, name = value.name.rpartition(".")
        return pickle.GLOBAL + f"{module}\n{name}\n".encode()
    if isinstance(value, Call):
        return pickled(type(value)) + pickled(value.args) + pickle.REDUCE
    if isinstance(value, tuple):
        return pickle.MARK + b"".join(map(pickled, value)) + pickle.TUPLE
    if isinstance(value, dict):
        entries = b"".join(pickled(key) + pickled(member) for key, member in value.items())
        return pickle.EMPTY_DICT + pickle.MARK + entries + pickle.SETITEMS
    # This drops the two bytes that name the protocol, and the one that ends the pickle.
    return pickle.dumps(value, 2)[2:-1]


def named(name: str) -> type[Call]:
    """A new stand-in for a name, such as `torch.float32`."""
    return type("Call", (Call,), {"name": name})
