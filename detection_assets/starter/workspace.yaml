load_from:
  - python_module: detection_assets.definitions
