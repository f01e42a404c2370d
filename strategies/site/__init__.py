"""What recipes are made of. All of it sees training samples only."""
