"""Which way a metric is better: as the user says, or else as its name shows."""

import re
from typing import Literal

from milepost.errors import Invalid
from milepost.policy.keep import Best
from milepost.policy.loading import validate

_LOWER_IS_BETTER = re.compile(r"loss|perplexity|(?<![a-z])(ppl|err(or)?|[wc]er|r?mse|mae|bp[bc])(?![a-z])", re.I)
_HIGHER_IS_BETTER = re.compile(r"accuracy|reward|bleu|rouge|score|(?<![a-z])(acc|f1|auc|m?iou|map)(?![a-z])", re.I)


def likely_mode(metric: str) -> Literal["min", "max"] | None:
    return "min" if _LOWER_IS_BETTER.search(metric) else "max" if _HIGHER_IS_BETTER.search(metric) else None


def parse_best(text: str | None) -> Best | None:
    """Parses the value of `--best`: METRIC=min, METRIC=max, or a metric whose name shows which."""
    if text is None:
        return None
    metric, _, mode = text.rpartition("=") if "=" in text else (text, "", likely_mode(text))
    if not (metric and mode in ("min", "max")):
        raise Invalid(f"--best {text}: write a metric and which way is better, such as eval_loss=min")
    return validate(Best, {"metric": metric, "mode": mode})
