"""Which inputs a metric reads by name: in `update_dict`, in a `Collection` and in the scorer."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from metrix._engine.convert import FIELDS, by_example
from metrix._util.typing import ArrayLike

Names: TypeAlias = Sequence[str] | None
Entries: TypeAlias = Mapping[str, ArrayLike]
# For each of `FIELDS`, the keyword that a member of a `Collection` reads, or None.
Keywords: TypeAlias = tuple[str | None, ...]


class Binding(NamedTuple):
    """What one metric declares of its inputs."""

    name: str
    key: str | None  # Its key, if it is in a `Collection`.
    label_names: Names
    output_names: Names
    extras: Mapping[str, str | None]  # The mask, weight, group and cluster that `on` named.
    reads: Mapping[str, bool]  # Whether it has a use for "labels", "group" and "cluster".
    needs_labels: bool = False
    of_values: bool = False  # Whether it reads plain values, as `Mean` does, and not predictions.
    splits_groups: bool = False

    def resolve(self, labels: Container[str], preds: Container[str]) -> tuple[Names, Names]:
        """Which labels and predictions it reads, where these are on offer. None names none.

        Its own names come first. A metric of plain values then looks for the entry of its name,
        and a member of a `Collection` for "labels" and "preds".
        """
        label_names, output_names = self.label_names, self.output_names
        if output_names is None and self.of_values and (self.key or self.name in preds):
            output_names = [self.name]
        if self.key:
            label_names = label_names or (["labels"] if "labels" in labels else None)
            output_names = output_names or (["preds"] if "preds" in preds else None)
        return label_names, output_names

    def entries(self, labels: ArrayLike, preds: Entries) -> tuple[Entries, Entries]:
        """What it reads of the two dicts that `update_dict` takes."""
        if not (isinstance(labels, Mapping) or hasattr(labels, "columns")):
            labels = {} if labels is None else {(self.label_names or ["labels"])[0]: labels}
        label_names, output_names = self.resolve(labels, preds)
        return pick("label_names", label_names, labels), pick("output_names", output_names, preds)

    def keywords(self, given: Entries, scalars: Container[str]) -> Keywords:
        """What it reads of the keywords that `Collection.update` was given."""
        label_names, output_names = self.resolve(given, given)
        if max(len(label_names or ()), len(output_names or ())) > 1:
            raise TypeError(f"{self.name} names several outputs or labels; .on() takes one of each")
        labels, preds = (label_names or ["labels"])[0], (output_names or ["preds"])[0]
        is_offered = label_names or labels in given
        has_labels = self.needs_labels or (self.reads["labels"] and is_offered)
        keys = {"labels": labels if has_labels else None, "preds": preds}
        for field in FIELDS[2:]:
            is_shared = field in given and preds not in scalars and self.reads.get(field, True)
            keys[field] = self.extras.get(field, field if is_shared else None)
            is_by_own_name = field == preds and self.output_names is None
            is_read_twice = is_shared and field not in self.extras
            if is_by_own_name or (is_read_twice and field in (keys["labels"], preds)):
                raise TypeError(
                    f"{self.name} would read {field}= as its data, but that is the {field} of "
                    "every member; pass the data under another keyword, and name that with .on()"
                )
        if self.splits_groups and preds in scalars and not keys["group"]:
            raise ValueError(
                f"{preds}= is a scalar, which {self.name} cannot divide among groups; pass a value "
                "for each row, or put PerGroup around the other members only"
            )
        if missing := [key for key in keys.values() if key and key not in given]:
            raise TypeError(
                f"{self.name} reads {missing[0]}=, which was not given (only {', '.join(given)}); "
                "pass it, or name another input with .on()"
            )
        return tuple(keys.values())


def pick(option: str, names: Names, given: Entries) -> Entries:
    """The entries of a dict that `label_names` or `output_names` asks for; without names, all."""
    if missing := [name for name in names or () if name not in given]:
        raise KeyError(f"{option} asks for {missing}, but there are only {list(given)}")
    picked = {name: given[name] for name in (given if names is None else names)}
    # In a list of batches, a list of numbers would look like a row.
    return {
        name: np.asarray(by_example(x)) if isinstance(x, list) else x for name, x in picked.items()
    }


def check_own_entries(members: Sequence[Binding], preds: Entries) -> None:
    """Raise if only some metrics of plain values find their names. The rest would pool all."""
    unnamed = [each.name for each in members if each.of_values and each.output_names is None]
    lacking = [name for name in unnamed if name not in preds]
    if 0 < len(lacking) < len(unnamed):
        raise KeyError(
            f"{lacking[0]} has no entry among {list(preds)}, as other members do; name it after "
            "one, or give it output_names="
        )


def why_named(members: Sequence[Binding]) -> str | None:
    """Why one array of labels and one of predictions cannot be meant for all of these members."""
    if len({str(dict(member.extras)) for member in members}) > 1:
        return "members that name their own mask, weight or group need a metrix.Collection"
    for option in ("label_names", "output_names"):
        asking = [member for member in members if getattr(member, option)]
        # If `Mean` names an output such as the loss, `Accuracy` must not take that for its scores.
        if option == "output_names" and any(member.of_values for member in asking):
            asking += [member for member in members if not member.of_values]
        asked = {str(getattr(member, option)): member for member in asking}
        if len(asked) > 1:
            each = " and ".join(f"{m.name} has {option}={names}" for names, m in asked.items())
            return f"{each}, so one batch cannot serve them all; pass two dicts to update_dict"
    return None
