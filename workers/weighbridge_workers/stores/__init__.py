"""The ledger keeps its records in SQLite for one process, and in Redis for a cluster."""
