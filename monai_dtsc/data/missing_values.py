"""The marks that people and programs leave where there is no value."""

import re

_SURE = re.compile(
    r"|#?n[/.]a\.?|#na|<na>|nan|nat|\(?null\)?|\\n|\?+|[-–—−_.]+|#[a-z/0]+[!?]|\(blank\)|\(empty\)|undefined"
    r"|unlabell?ed|not[ _]?(labell?ed|available)|no[ _]?label|tbd|todo",
    re.IGNORECASE,
)
# Each of these is also a real class somewhere: sodium, a grade of none, a missing tooth, a class numbered -1.
_DOUBTFUL = re.compile(r"na|none|nil|unknown|unk|missing|pending|not[ _]?applicable|-1|-9+|9{3,}", re.IGNORECASE)


def is_missing(text: str) -> bool:
    """Whether a cell is empty, or holds a mark such as `#N/A` that can only mean the same."""
    return bool(_SURE.fullmatch(text))


def may_be_missing(text: str) -> bool:
    """Whether a label such as `NA` or `None` could be either a class or the lack of one."""
    return bool(_DOUBTFUL.fullmatch(text))


def is_blank(text: str) -> bool:
    """Whether a cell that cannot hold a class has no value."""
    return is_missing(text) or (may_be_missing(text) and text != "-1")
