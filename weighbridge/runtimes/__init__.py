"""Says which runtimes load a checkpoint, from the table that the conformance suite tests."""
