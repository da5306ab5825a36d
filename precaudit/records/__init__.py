"""Plain, frozen records and the trace file. Nothing here imports torch."""
