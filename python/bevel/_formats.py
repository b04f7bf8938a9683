"""Versions of what users save."""


def check_format(saved: int, known: int, what: str) -> None:
    if saved != known:
        raise ValueError(f"this {what} was saved in format {saved}: load it with a later Bevel")
