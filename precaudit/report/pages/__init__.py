"""What each kind of result puts on its page."""
