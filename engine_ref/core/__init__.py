"""The core schedules steps on plain integers. Nothing here imports torch or reads a device."""
