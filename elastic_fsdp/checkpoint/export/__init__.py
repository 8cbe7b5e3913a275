"""Writing a checkpoint's weights in the formats of other tools."""
