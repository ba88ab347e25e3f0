"""Lets a built-in metric declare its settings, from which its constructor is made.

That constructor's signature in turn gives `get_config`, `help` and the name of the metric's state.
"""

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar, dataclass_transform

from metrix._core import arguments
from metrix._util import checks

Class = TypeVar("Class", bound=type)
OnInvalid: TypeAlias = Literal["raise", "skip"]

# MXNet takes these by position, and in this order.
NAMES = ("name", "output_names", "label_names")
_CHECKS: dict[object, Callable[..., object]] = {
    bool: checks.flag,
    int: checks.whole,
    float: checks.number,
}


@dataclasses.dataclass(frozen=True)
class Setting:
    default: object
    alias: str | None
    convert: Callable[[Any], object] | None
    limits: dict[str, float]
    attribute: str = ""
    annotation: Any = None

    def checked(self, name: str, value: object) -> object:
        """A flag, a number or a choice is checked by its annotation, and anything else later."""
        if self.convert:
            return self.convert(value)
        is_union = typing.get_origin(self.annotation) in (typing.Union, types.UnionType)
        kinds = typing.get_args(self.annotation) if is_union else (self.annotation,)
        optional = [None] * (types.NoneType in kinds)
        if len(kinds) - len(optional) > 1 or (value is None and optional):
            return value
        if typing.get_origin(kinds[0]) is Literal:
            return checks.choice(name, value, [*typing.get_args(kinds[0]), *optional])
        return _CHECKS[kinds[0]](name, value, **self.limits) if kinds[0] in _CHECKS else value


def setting(
    *,
    default: object = inspect.Parameter.empty,
    alias: str | None = None,
    convert: Callable[[Any], object] | None = None,
    kw_only: bool = True,
    **limits: float,
) -> Any:
    """Declare a setting, as the value of an annotated attribute.

    Args:
        default: its value if it is not given.
        alias: its keyword, if the attribute is private. Two leading underscores keep it apart
            from the attributes of users' subclasses.
        convert: checks the value in place of the annotation, and gives what to keep.
        kw_only: only for type checkers, which take the others in the order first declared.
        **limits: the `least` and the `most` of a number.
    """
    return Setting(default, alias, convert, limits)


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(setting,))
def declared(*positional: str, without: Sequence[str] = ()) -> Callable[[Class], Class]:
    """Make a class decorator that adds a class's settings to those of its bases.

    The constructor checks each and keeps it as an attribute. Settings that are named as fields of
    the class's `inputs` are also put in those, and are to be read from there.
    `_configure` then works out whatever follows.

    Args:
        *positional: the settings that may be given by position.
        without: the bases' settings that this class has no use for.
    """

    def decorate(cls: Any) -> Any:
        found: dict[str, Setting] = {}
        for attribute, annotation in inspect.get_annotations(cls).items():
            if isinstance(each := vars(cls).get(attribute), Setting):
                each = dataclasses.replace(each, attribute=attribute, annotation=annotation)
                found[each.alias or attribute] = each
                delattr(cls, attribute)
        for base in reversed(cls.__bases__):
            found |= {k: v for k, v in getattr(base, "_declared", {}).items() if k not in found}
        cls._declared = {name: each for name, each in found.items() if name not in without}
        if hasattr(cls, "_configure"):  # Otherwise it only lends its settings to metrics.
            cls.__init__ = arguments.recorded(_constructor(cls, positional))
        return cls

    return decorate


def _constructor(cls: Any, positional: Sequence[str]) -> Callable[..., None]:
    parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    for name in dict.fromkeys([*positional, *cls._declared]):
        each = cls._declared[name]
        kind = parameters[0].kind if name in positional else inspect.Parameter.KEYWORD_ONLY
        parameters += [
            inspect.Parameter(name, kind, default=each.default, annotation=each.annotation)
        ]
    signature = inspect.Signature(parameters)
    # Its bases' settings are dealt with here, so the next constructor is the one after theirs.
    metrics = [each for each in cls.__mro__ if issubclass(each, cls._base)]
    first_declared = next(each for each in reversed(metrics) if "_declared" in vars(each))

    def __init__(self: Any, *args: object, **kwargs: object) -> None:
        given = {name: each.default for name, each in cls._declared.items()}
        given |= dict(zip(positional, args, strict=False)) | kwargs
        shared = {name: given.pop(name) for name in SharedSettings._declared if name in given}
        given = {name: cls._declared[name].checked(name, value) for name, value in given.items()}
        fields = {k: v for k, v in given.items() if hasattr(getattr(cls, "inputs", None), k)}
        if fields:
            self.inputs = dataclasses.replace(cls.inputs, **fields)
        for name, value in given.items():
            attribute = cls._declared[name].attribute
            # What `inputs` holds is read from there, so a subclass may use that name as it likes.
            if not (name in fields and attribute in dir(self)):
                setattr(self, attribute, value)
        self._configure()
        super(first_declared, self).__init__(**shared)

    __init__.__qualname__ = f"{cls.__qualname__}.__init__"
    __init__.__signature__ = signature  # type: ignore[attr-defined]
    return __init__


@declared()
class SharedSettings:
    """The arguments of `Metric` itself."""

    _declared: typing.ClassVar[dict[str, Setting]]
    _name: str | None = setting(default=None, alias="name", kw_only=False)
    _output_names: Sequence[str] | None = setting(default=None, alias="output_names", kw_only=False)
    _label_names: Sequence[str] | None = setting(default=None, alias="label_names", kw_only=False)
    _ignore_label: float | None = setting(default=None, alias="ignore_label")
    _on_invalid: OnInvalid = setting(default="raise", alias="on_invalid")
