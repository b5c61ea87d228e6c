"""The work behind each command of `detection-assets`, imported only when it is called."""
