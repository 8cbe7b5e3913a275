"""The driver's decisions, as functions of what it has observed. Nothing here has a clock or uses Ray."""
