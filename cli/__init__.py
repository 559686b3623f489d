"""The `precast` command: arguments and display only."""
