"""The protocol's messages, and every use of Flower's internals."""
