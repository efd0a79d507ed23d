"""Short model names for tables and figures."""

import re
from collections import Counter
from collections.abc import Iterable

import pandas as pd

_MAX_NAME_LENGTH = 32
_MEMBER_SEPARATOR = "+"
_PROVIDER_PREFIX = re.compile(r"^(timm|torchvision|transformers)/")
# The name of a timm model ends with the tag of its weights, as in `resnet50.tv_in1k`. A tag such as `tf_adv_in1k`
# does not match, because an adversarially trained model must not appear to be the undefended one.
_TIMM_NAME = re.compile(r"timm/([\w-]+)\.(?![\w-]*adv)[\w-]+")
_NAME_COLUMNS = ("source", "victim", "model", "member", "other")
_TEXT_COLUMNS = ("curve", "fusion", "note", "series")


class ShortNames:
    """Maps model names to the shortest forms that are still distinct.

    A name loses its provider prefix, its timm weights tag and, above 32 characters, its middle. It keeps each of these
    parts if it could otherwise be confused with another name. The members of an ensemble are shortened one by one.

    Args:
        names: All names that appear together.

    Attributes:
        short_by_name: The short form of each name.
    """

    def __init__(self, names: Iterable[str]) -> None:
        members_by_name = {name: name.split(_MEMBER_SEPARATOR) for name in names}
        short_members = _choose_distinct_forms({member for members in members_by_name.values() for member in members})
        self.short_by_name = {
            name: _MEMBER_SEPARATOR.join(short_members[member] for member in members)
            for name, members in members_by_name.items()
        }
        # The longest names are first, so that a name is not replaced inside another name.
        sorted_names = sorted(filter(None, self.short_by_name), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, sorted_names)))

    def shorten_text(self, text: str) -> str:
        """Return `text` with each name replaced by its short form."""
        return self._pattern.sub(lambda match: self.short_by_name.get(match[0], match[0]), text)

    def shorten_frame(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return `frame` with short names in the columns, index levels and column levels that hold model names."""
        for axis in ("index", "columns"):
            for level in set(getattr(frame, axis).names).intersection(_NAME_COLUMNS):
                frame = frame.rename(self.short_by_name, axis=axis, level=level)
        if frame.columns.nlevels > 1:
            return frame
        text_columns = frame.columns.intersection([*_NAME_COLUMNS, *_TEXT_COLUMNS])
        return frame.assign(**{name: frame[name].map(self.shorten_text, na_action="ignore") for name in text_columns})


def find_model_names(frame: pd.DataFrame) -> list[str]:
    """Return the model names in the columns, index levels and column levels of `frame`."""
    columns = [frame[name] for name in _NAME_COLUMNS if name in frame]
    axes = (frame.index, frame.columns)
    levels = [axis.get_level_values(name) for axis in axes for name in _NAME_COLUMNS if name in axis.names]
    return [name for values in (*columns, *levels) for name in pd.Series(values).dropna().unique()]


def shorten_model_names(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with short names that are distinct within it."""
    return ShortNames(find_model_names(frame)).shorten_frame(frame)


def _choose_distinct_forms(names: set[str]) -> dict[str, str]:
    forms_by_name = {name: _list_forms(name) for name in names}
    while True:
        counts = Counter(forms[0] for forms in forms_by_name.values())
        ambiguous_forms = [forms for forms in forms_by_name.values() if counts[forms[0]] > 1 and len(forms) > 1]
        if not ambiguous_forms:
            return {name: forms[0] for name, forms in forms_by_name.items()}
        for forms in ambiguous_forms:
            del forms[0]


def _list_forms(name: str) -> list[str]:
    """Return the forms of `name`, from the shortest to `name` itself."""
    forms = [_PROVIDER_PREFIX.sub("", name) or name, name]
    if match := _TIMM_NAME.fullmatch(name):
        forms.insert(0, match[1])
    if len(forms[0]) > _MAX_NAME_LENGTH:
        end_length = (_MAX_NAME_LENGTH - len("...")) // 2
        forms.insert(0, f"{forms[0][:end_length]}...{forms[0][-end_length:]}")
    return list(dict.fromkeys(forms))
