"""Getting between torch and the program: its patches, the kinds of ops, and where each op runs."""
