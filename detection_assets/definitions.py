"""Dagster's entry point: `dagster asset materialize -m detection_assets.definitions --select '*'`."""

from detection_assets.garbage import collect_rarely
from detection_assets.orchestration.project_defs import build_defs
from detection_assets.project import load_project

collect_rarely()
defs = build_defs(load_project())
