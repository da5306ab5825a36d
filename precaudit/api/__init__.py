"""The public classes and functions: thin layers over the records, the tracer and the reports."""
