"""Running studies in this process. It stands above both apps, and the command line on it."""
