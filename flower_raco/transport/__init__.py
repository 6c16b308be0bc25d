"""Carries the protocol's messages over Flower. Every use of Flower's internals is in this package.

Flower has no public way to join a SuperLink as a node, or to take a run's task there. So this
package uses its internals, and the project pins Flower's minor version. Nothing here reads a record
or makes a reply: it passes on the bytes that the core returns, as a stock SuperNode does.
"""
