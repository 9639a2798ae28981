"""Loops over bytes and indices, compiled by Numba. Importing a module here does not import Numba."""
