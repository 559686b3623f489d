"""The one place that asks the operating system about hardware and memory."""
