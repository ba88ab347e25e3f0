"""Why a row is set aside."""

import enum


class Cause(enum.Enum):
    """Each with what was wrong and what to do about it. Checkpoints store the names."""

    BAD_WEIGHT = (
        "a weight that is negative or not finite",
        "pass finite weights of zero or more",
    )
    BAD_GROUP = (
        "a group id that is out of range or not whole",
        "pass ids from 0 to num_groups - 1",
    )
    BAD_LABEL = (
        "a label that is out of range or not whole",
        "pass labels from 0 to the class count less one (with one_hot, a single 1 among zeros), "
        "give a binary metric num_classes= for more than two classes, and leave padding out with "
        "ignore_label= or mask=",
    )
    NON_FINITE_LABEL = (
        "a label that is NaN, infinite or beyond float32's range",
        "leave such rows out with mask= or ignore_label=",
    )
    BAD_CLASS_ID = (
        "a predicted class id that is out of range or not whole",
        "predictions shaped like the labels are class ids; if they are scores, pass threshold=, "
        "and if the labels are one-hot, pass one_hot=True",
    )
    BAD_PROBABILITY = (
        "a probability outside [0, 1]",
        "if the predictions are logits, pass from_logits=True",
    )
    NAN_PREDICTION = (
        "a NaN prediction",
        "the model may have diverged",
    )

    def __init__(self, fault: str, remedy: str) -> None:
        self.fault, self.remedy = fault, remedy
