telemetry:
  enabled: false

# Runs launched from the UI wait their turn, since one training uses the whole machine.
concurrency:
  runs:
    max_concurrent_runs: 1
