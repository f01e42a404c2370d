"""A real federation: credentials, the coordinator's process and a site's."""
