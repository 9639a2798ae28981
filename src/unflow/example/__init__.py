"""A small ranking model, which scripts/train_example.py makes from a synthetic click log."""

import os

PATH = os.path.join(os.path.dirname(__file__), "ranker")

REQUEST = {
    "city": ["hangzhou", "hangzhou", "hangzhou"],
    "interests": ["tea|books", "tea|books", "tea|books"],
    "category": ["tea", "books", "games"],
    "price": [12.0, 30.0, 30.0],
}
"""Three items for one user."""
