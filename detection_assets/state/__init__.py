"""What cannot be made again: split memory, class ids, trainings' starts, history and releases.

It is written outside the cached stages and under the store's locks, by every entry point alike.
"""
