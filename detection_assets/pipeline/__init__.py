"""The wiring: it gives each stage its inputs, and writes the state. Every entry point goes through it.

A step first takes the steps that it depends on, which cost next to nothing when they are up to date. So it never
reads a result that is stale or damaged. Only `files` and `model` are taken as they were last materialised.
"""
