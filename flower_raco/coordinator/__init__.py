"""The coordinator, which takes any plan through its rounds. It never sees a record."""
