"""Recorded requests, which calibration and the tools replay: how they are read, and fitted to a model."""
