"""The members of a mapping: its items, and the attributes that say more than its items do.

    result = Result({"cat": 0.7}); result.took = 0.2     {"cat": 0.7, "took": {"(attribute)": 0.2}}

An attribute lies under its own name, where a rule can reach it, but it must not pass for an item: after
`del config["token"]`, an `EasyDict` still has `config.token`.
"""

import functools
import gc
import inspect
import sys
import types
from collections import ChainMap, UserDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from json_regress.values.kinds import Private, as_data, own_attributes
from json_regress.values.paths import MAX_DEPTH
from json_regress.values.tree import Refused

Items = Collection[tuple[Any, object]]

_ONLY_ITEMS = {"bidict", "flax", "numpy", "omegaconf", "pyrsistent", "tensordict"} | (
    sys.stdlib_module_names - {"abc", "types"}
)
"""The libraries whose mappings are nothing but their items. A class made at run time may claim `abc`."""
_ALL_VALUES = {
    "django": "getlist",
    "httpx": "get_list",
    "httpx2": "get_list",
    "multidict": "getall",
    "starlette": "getlist",
    "urllib3": "getlist",
    "werkzeug": "getlist",
}
"""By library, the method that gives every value of a key in headers or a form, where `items` gives one."""
_CASELESS = ("Header", "CaseInsensitive", "CIMultiDict")
"""Parts of the names that the HTTP libraries give to such classes."""
_SCALARS = (str, bytes, int, float, bool)


def members_of(mapping: Mapping[Any, object], fields: dict[str, object] | None) -> Items:
    """The items and the attributes of a mapping. It has `fields` if it is a dataclass or a model too.

    A `ModelOutput` of transformers repeats each field as an item unless it is `None`.
    """
    if any(map(_hides_values, _behind(mapping))):
        cause = f"a {type(mapping).__name__} shows one value of each key of a form or of headers: pass those"
        return [("(items)", Refused(cause))]
    items = _items_of(mapping)
    if fields is None:
        beside = _beside_items(mapping, items)
    else:
        by_key = dict(items)
        beside = _without_storage(type(mapping), _unlike_items(fields, by_key), by_key)
        items = [*items, *((name, beside.pop(name)) for name in list(beside) if name not in by_key)]
    return [*items, *attribute_members(beside, dict(items)).items()] if beside else items


def is_mapping(value: object) -> bool:
    """Werkzeug's headers are no `Mapping` to Python, since a key may repeat."""
    kind: type = type(value)
    return isinstance(value, Mapping) or _all_values_method(kind) is not None


def header_names(mapping: Mapping[Any, object]) -> set[str]:
    """The keys of a mapping that finds them in any case. Other mappings have none."""
    if not _folds_case(type(mapping)):
        return set()
    return {key for key, _ in _items_of(mapping) if isinstance(key, str)}


@functools.lru_cache(maxsize=256)
def _folds_case(kind: type) -> bool:
    return any(word in base.__name__ for base in kind.__mro__ for word in _CASELESS)


def attribute_members(beside: dict[str, object], items: Collection[object]) -> dict[str, object]:
    """The members for a mapping's attributes. Those whose name an item has taken lie together."""
    members: dict[str, object] = {
        name: {"(attribute)": Private(member)} for name, member in beside.items() if name not in items
    }
    # After `output.loss = None`, a `ModelOutput` still has the item. A recording would pass over a None.
    if shadowed := {
        name: "None" if member is None else member for name, member in beside.items() if name in items
    }:
        members["(attributes)"] = Private(shadowed)
    return members


def item_of(container: Any, key: object) -> object:
    """An item may be worked out as it is read, as a config's references are, and so may raise.

    The error's text is left out, since it may quote a value that the rules ignore.
    """
    try:
        return container[key]
    except Exception as error:
        return Refused(f"reading this item of a {type(container).__name__} raised {type(error).__name__}")


def _behind(view: object) -> list[object]:
    """The mappings that one of the standard library's views reads from."""
    if type(view) is types.MappingProxyType:
        return gc.get_referents(view)  # It has no attribute for that.
    return list(view.maps) if isinstance(view, ChainMap) else []


def _hides_values(mapping: Any) -> bool:
    """Whether a view of this mapping would lose a value, or take a pair of key and value for a key."""
    kind: type = type(mapping)
    if all_values := _all_values_method(kind):
        return not isinstance(mapping, Mapping) or any(len(all_values(mapping, key)) > 1 for key in mapping)
    return any(map(_hides_values, _behind(mapping)))


def _items_of(mapping: Mapping[Any, object]) -> Items:
    """The class is asked, since in a mapping with dot access an item named `items` hides the method."""
    if all_values := _all_values_method(type(mapping)):
        return [
            (key, _one_or_all(all_values(mapping, key))) for key in dict.fromkeys(type(mapping).keys(mapping))
        ]
    if isinstance(mapping, dict):
        return list(type(mapping).items(mapping))
    return [(key, item_of(mapping, key)) for key in mapping]


@functools.lru_cache(maxsize=256)
def _all_values_method(kind: type) -> Callable[[Any, Any], list[object]] | None:
    for base in kind.__mro__:
        if (name := _ALL_VALUES.get(_library(base))) and hasattr(base, name):
            method: Callable[[Any, Any], list[object]] = getattr(kind, name)
            return method
    return None


def _one_or_all(values: list[object]) -> object:
    """A key with one value is an ordinary item, unless that value could be taken for several."""
    return values[0] if len(values) == 1 and not isinstance(values[0], list | tuple) else values


def _library(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _beside_items(mapping: Mapping[Any, object], items: Items) -> dict[str, object]:
    kind: type = type(mapping)
    if _library(kind) in _ONLY_ITEMS and not isinstance(mapping, dict | UserDict | ChainMap):
        return {}
    if _library(kind) in _ALL_VALUES and _all_values_method(kind):
        return {}
    attributes = own_attributes(mapping, ["maps"] if isinstance(mapping, ChainMap) else [])
    if not attributes:
        return {}
    by_key = dict(items)
    beside = _without_storage(kind, _unlike_items(attributes, by_key), by_key)
    return {name: as_data(member) for name, member in beside.items()}


def _without_storage(
    kind: type, attributes: dict[str, object], items: dict[Any, object]
) -> dict[str, object]:
    """The attributes or fields of a mapping, but for the containers that its items come from."""
    kept: dict[str, object] = {}
    for name, member in attributes.items():
        held: Any = member.value if type(member) is Private else member
        if not (
            (is_mapping(held) or isinstance(held, list | tuple)) and name in _names_that_give_items(kind)
        ):
            kept[name] = member
        elif len(held) and not _holds_only(items, held):
            # Comparing it would show the items a second time, under paths that no rule was written for.
            kept[name] = Refused(f"a {kind.__name__} keeps more than its items here: pass dict() of it")
    return kept


def _unlike_items(attributes: dict[str, object], items: dict[Any, object]) -> dict[str, object]:
    """The attributes that are set, and that do not just repeat the item of their name."""
    return {
        name: member
        for name, member in attributes.items()
        if (not _repeats(member, items[name]) if name in items else member is not None)
    }


@functools.lru_cache(maxsize=256)
def _names_that_give_items(kind: type) -> set[str]:
    """The names in the code by which a class gives its items, and in the methods that this code names.

    Only such an attribute can be where the items are kept. A `ranking` may list the same keys, and is data.
    """
    found: set[str] = set()
    waiting = {"__getitem__", "__iter__"}
    while waiting:
        found.add(name := waiting.pop())
        for base in kind.__mro__:
            method = vars(base).get(name)
            method = method.fget if isinstance(method, property) else method
            if inspect.isfunction(method):
                waiting |= set(getattr(inspect.unwrap(method), "__code__", method.__code__).co_names) - found
    return found


def _holds_only(items: dict[Any, object], attribute: Any) -> bool:
    """Whether an attribute has these items, or their keys, their values or pairs of them, and no more."""
    if is_mapping(attribute):
        by_key = dict(_items_of(attribute))
        if _repeats(by_key, items):
            return True
        attribute = by_key.values()
    if len(attribute) != len(items):
        return False
    known = {id(part) for item in items.items() for part in item}
    return all(
        id(each) in known or (type(each) is tuple and known.issuperset(map(id, each))) for each in attribute
    )


def _repeats(held: Any, item: Any, depth_left: int = MAX_DEPTH) -> bool:
    """Whether `held` says nothing that `item` does not. Pickling copies an item, and a config may wrap it.

    `==` would not do: it takes 1 for True, and gives an array for two arrays.
    """
    if held is item:
        return True
    if type(held) in _SCALARS:
        return type(held) is type(item) and (held == item or (held != held and item != item))
    if not depth_left:
        return False
    if type(held) in (list, tuple) and isinstance(item, list | tuple) and len(held) == len(item):
        return all(_repeats(*pair, depth_left - 1) for pair in zip(held, item, strict=True))
    if not (isinstance(held, dict) and isinstance(item, Mapping)):
        return False
    mine, theirs = dict(_items_of(held)), dict(_items_of(item))
    if mine.keys() != theirs.keys() or not all(
        _repeats(mine[key], theirs[key], depth_left - 1) for key in mine
    ):
        return False
    return not _beside_items(held, mine.items())
