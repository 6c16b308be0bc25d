"""The coordinator, which takes any plan through its rounds. It sees no record."""
