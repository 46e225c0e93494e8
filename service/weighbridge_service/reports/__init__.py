"""These modules turn a job's report into words and files for people."""
