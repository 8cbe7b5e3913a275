"""Measuring one rank's steps: its own work, apart from its waiting for other ranks, and traces on request."""
