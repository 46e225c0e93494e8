"""Where the ledger keeps its records: SQLite for one process, Redis for a cluster."""
