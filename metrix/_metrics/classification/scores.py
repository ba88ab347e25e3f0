"""The settings that say how to read a classifier's predictions."""

from metrix._core.settings import declared, setting
from metrix.inputs._class_names import ClassNames, checked_names


@declared()
class ScoreSettings:
    """Those of every metric that takes class scores. `metrix.inputs.Classes` explains each."""

    axis: int = setting(default=-1)
    from_logits: bool = setting(default=False)
    one_hot: bool = setting(default=False)
    class_names: ClassNames | None = setting(default=None, convert=checked_names)
