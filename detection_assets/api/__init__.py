"""What `import detection_assets` offers: a third door to the stages, beside Dagster and the commands."""
