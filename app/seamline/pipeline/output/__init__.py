"""The report and the artifacts."""
