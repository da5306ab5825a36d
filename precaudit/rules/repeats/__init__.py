"""Running the user's code once more than the user did, without leaving a mark."""
