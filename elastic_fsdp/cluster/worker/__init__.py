"""The process that trains one rank."""
