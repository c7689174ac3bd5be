"""The versions of what this release stores. ``book/formats.md`` describes the files."""

from adapterbook.errors import InputError

#: The format of records, checkpoints, settings and every other file but an adapter.
FORMAT = 1
ADAPTER_FORMAT = 2


def check_format(found: object, name: object) -> None:
    """Refuse a file that a later release wrote."""
    if isinstance(found, int) and found > FORMAT:
        raise InputError(
            f"{name} is in format {found}, and this release reads up to format {FORMAT}. "
            "Upgrade adapterbook."
        )
