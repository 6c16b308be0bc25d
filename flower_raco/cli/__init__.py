"""The `flower-raco` command. Commands import what they need when run, so help is quick."""
