"""Work that runs the user's code several times."""
