"""What a reader of the papers can skip, one job a file."""
