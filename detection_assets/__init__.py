"""A Dagster pipeline from labelled images to trained detectors, mAP and reports."""
