"""What a slot does, with no Ray and no torch: keeping snapshots, and watching its workers' processes."""
