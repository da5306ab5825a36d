"""The devices that a run uses: their streams, their memory, and copies from them to the host."""
