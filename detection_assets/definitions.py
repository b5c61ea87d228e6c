"""Dagster's entry point: `dagster asset materialize -m detection_assets.definitions --select '*'`."""

from detection_assets.exiting import exit_quickly
from detection_assets.orchestration.project_defs import build_defs
from detection_assets.project import load_project

exit_quickly()
defs = build_defs(load_project())
