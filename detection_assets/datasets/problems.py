"""Reporting rows of a table as problems."""

import pandas as pd

from detection_assets.store.tables import Action, Problem

Problems = list[Problem]


def report(problems: Problems, rows: pd.DataFrame, kind: str, action: Action, message: str) -> None:
    """A problem for each row, whose columns fill the fields of `message`."""
    for row in rows.to_dict("records") if len(rows) else ():
        line = None if pd.isna(row["line"]) else int(row["line"])
        problems.append(Problem(row["file"], line, kind, action, message.format(**row)))
