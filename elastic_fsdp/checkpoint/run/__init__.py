"""A run's directory: its log of commits, retention, and the tools that check and repair it."""
