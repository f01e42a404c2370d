"""What methods and recipes are made of at a site. All of it sees training samples only."""
