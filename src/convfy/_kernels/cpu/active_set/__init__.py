"""The active-set method, for any task that can offer its best decisions."""
