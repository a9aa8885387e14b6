"""The ops around attention."""
