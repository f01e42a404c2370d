"""What users set: a study's settings, its folder, and a site owner's policy."""
