"""The `[masking]` table: what is hidden besides the usual secrets, and who may reveal it."""

import re
from dataclasses import dataclass, field

from timetravel.errors import Invalid

from .signing_in import PERSON_ROLES


@dataclass(frozen=True)
class MaskRules:
    fields: list[str] = field(default_factory=list)  # paths, such as "customer.ssn"
    patterns: list[str] = field(default_factory=list)
    readable: list[str] = field(default_factory=list)  # paths that only look like secrets

    def __post_init__(self) -> None:
        for setting, paths in (("fields", self.fields), ("readable", self.readable)):
            for path in paths:
                if re.search(r"[\[\]$]", path) or not all(map(str.strip, path.split("."))):
                    raise Invalid(
                        f"{setting} has {path!r}, which is not a path. Join names with dots, as in "
                        '"cards.number", which covers every item if `cards` is a list.'
                    )
        for pattern in self.patterns:
            _check_pattern(pattern)


def _check_pattern(pattern: str) -> None:
    if "\b" in pattern:
        raise Invalid(f"patterns has {pattern!r}, with a backspace. Put it in single quotes.")
    try:
        matches_nothing = re.fullmatch(pattern, "")
    except (re.error, OverflowError) as error:
        raise Invalid(f"patterns has {pattern!r}, which is not valid: {error}.") from None
    if matches_nothing:
        raise Invalid(f"patterns has {pattern!r}, which matches empty text.")


@dataclass(frozen=True)
class MaskingConfig(MaskRules):
    sources: dict[str, MaskRules] = field(default_factory=dict)
    reveal_roles: list[str] = field(default_factory=lambda: ["admin"])
    reveal_period: float = 300

    def __post_init__(self) -> None:
        super().__post_init__()
        for role in self.reveal_roles:
            if role not in PERSON_ROLES:
                known = ", ".join(PERSON_ROLES)
                raise Invalid(f"reveal_roles has {role!r}. Choose from {known}.")
