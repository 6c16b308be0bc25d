"""Carrying the protocol's messages over Flower. Every use of Flower's internals is here.

Flower has no public API for joining a SuperLink as a node, or for coordinating a run from another
machine. So this package uses Flower's internals, and the project pins Flower's minor version.
Nothing here reads a record or makes a reply. It passes on the bytes that `flower_raco.core`
returns, as a stock SuperNode does.
"""
