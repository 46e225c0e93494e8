"""These modules set results side by side, for the command line and the dashboard alike."""
